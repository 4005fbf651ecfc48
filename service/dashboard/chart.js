import { html, svg } from "./dom.js";

const WIDTH = 300, HEIGHT = 160, LEFT = 50, RIGHT = 24, TOP = 10, BOTTOM = 24;

function axis(values, from, to) {
  let low = Math.min(...values), high = Math.max(...values);
  if (low === high) [low, high] = [low - (Math.abs(low) || 1) / 20, high + (Math.abs(high) || 1) / 20];
  return { place: (value) => from + ((value - low) / (high - low)) * (to - from), ticks: [low, (low + high) / 2, high] };
}

// Points are {x, y, kind?, label?}.
export function chart(title, points, { line = false, dots = true, xText = (x) => +x.toFixed(1) } = {}) {
  if (!points.length) return null;
  const x = axis(points.map((point) => point.x), LEFT + 6, WIDTH - RIGHT);
  const y = axis(points.map((point) => point.y), HEIGHT - BOTTOM, TOP);
  return html("figure", {}, html("figcaption", {}, title),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      y.ticks.map((tick) => [
        svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y.place(tick), y2: y.place(tick) }),
        svg("text", { x: LEFT - 5, y: y.place(tick) + 3, "text-anchor": "end" }, tick.toPrecision(4)),
      ]),
      x.ticks.map((tick) => svg("text", { x: x.place(tick), y: HEIGHT - 6, "text-anchor": "middle" }, xText(tick))),
      line && svg("polyline", { points: points.map((p) => `${x.place(p.x)},${y.place(p.y)}`).join(" ") }),
      dots && points.map((p) =>
        svg("circle", { cx: x.place(p.x), cy: y.place(p.y), r: p.kind === "served" ? 5 : 3, class: p.kind },
          svg("title", {}, p.label ?? p.y.toPrecision(5))))));
}
