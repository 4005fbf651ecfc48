// The form that stands in for every page while the server wants a key.

import { ApiError, setKey } from "./core/api.js";
import { html, useMemo, useState } from "./core/view.js";
import { Form, TextField } from "./parts/form.js";
import { Card } from "./parts/layout.js";

function whyRefused(refusal, sentKey) {
  if (refusal.field) return refusal; // no key would help
  if (!sentKey) return null;
  const reason =
    refusal.status === 401
      ? "That key is not this server's."
      : "That key only calls models. The dashboard needs the admin key.";
  return new ApiError(reason, refusal.status, "key");
}

export function SignIn({ refusal, sentKey }) {
  const [typed, setTyped] = useState("");
  const error = useMemo(() => whyRefused(refusal, sentKey), [refusal.message, sentKey]);
  // A header cannot hold a control character, and a paste may bring one.
  const submit = () => setKey(typed.replace(/\p{Cc}/gu, "").trim());
  return html`
    <div class="sign-in">
      <${Card} title="Sign in">
        <${Form} onSubmit=${submit} error=${error}
          buttons=${html`<button class="primary">Sign in</button>`}>
          <${TextField} label="Admin key" at="key" type="password" required maxlength="4096"
            autocomplete="current-password" value=${typed} onValue=${setTyped}
            hint="The server's \`SHARDREC_ADMIN_KEY\`. It is kept in this tab only." />
        <//>
      <//>
    </div>`;
}
