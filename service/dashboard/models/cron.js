// Between a cron expression and the choices of a form: {rhythm, day, time, cron}.

export const RHYTHMS = {
  hourly: "Every hour",
  daily: "Every day",
  weekly: "Every week",
  cron: "By a cron expression",
};
export const DAYS = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];
const HOURLY = "0 * * * *";

export function timesOf(cron) {
  const fixed = cron.match(/^(\d\d?) (\d\d?) \* \* ([0-6*])$/);
  if (!fixed) return { rhythm: cron === HOURLY ? "hourly" : "cron", day: 1, time: "02:00", cron };
  const [, minute, hour, day] = fixed;
  const time = `${hour.padStart(2, "0")}:${minute.padStart(2, "0")}`;
  return day === "*"
    ? { rhythm: "daily", day: 1, time, cron }
    : { rhythm: "weekly", day, time, cron };
}

export function cronOf({ rhythm, day, time, cron }) {
  if (rhythm === "cron") return cron;
  if (rhythm === "hourly") return HOURLY;
  const [hour, minute] = time.split(":").map(Number);
  return `${minute} ${hour} * * ${rhythm === "weekly" ? day : "*"}`;
}

export function timesText(cron) {
  const { rhythm, day, time } = timesOf(cron);
  return {
    hourly: "Every hour",
    daily: `Every day at ${time}`,
    weekly: `Every ${DAYS[day]} at ${time}`,
    cron: `By the cron expression ${cron}`,
  }[rhythm];
}
