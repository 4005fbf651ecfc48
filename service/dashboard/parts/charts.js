// Charts. They are drawn at the width that they get, so their text has one size on every screen.

import { html, useLayoutEffect, useRef, useState } from "../core/view.js";
import { numberAxis } from "./ticks.js";

const HEIGHT = 220;
const TOP = 10;
const BOTTOM = 42;
const RIGHT = 26;
const CHARACTER_WIDTH = 7.5;
const PIXELS_A_TICK = 68;

function useWidth() {
  const element = useRef();
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setWidth(entry.contentRect.width));
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return [element, width];
}

// `series` are {name, kind, points: [{x, y, text}], hasLine, hasDots}. `kind` is a colour's class.
export function Chart({ title, xName, series, xAxis = numberAxis, yAxis = numberAxis }) {
  const [element, width] = useWidth();
  const drawn = series.filter(({ points }) => points.length);
  return html`
    <figure class="chart" ref=${element}>
      <figcaption>${title}</figcaption>
      <svg width=${width} height=${HEIGHT} role="img" aria-label=${title}>
        ${width > 0 && html`<${Plot} ...${{ width, xName, xAxis, yAxis }} series=${drawn} />`}
      </svg>
      ${drawn.length > 1 && html`<${Legend} entries=${drawn} />`}
    </figure>`;
}

function Plot({ width, xName, xAxis, yAxis, series }) {
  const all = series.flatMap(({ points }) => points);
  const vertical = yAxis(
    all.map(({ y }) => y),
    5,
  );
  const left = 12 + CHARACTER_WIDTH * Math.max(...vertical.ticks.map(({ text }) => text.length));
  const room = width - left - RIGHT;
  const horizontal = xAxis(
    all.map(({ x }) => x),
    Math.max(2, room / PIXELS_A_TICK),
  );
  const floor = HEIGHT - BOTTOM;
  const x = (value) => left + room * horizontal.place(value);
  const y = (value) => floor - (floor - TOP) * vertical.place(value);
  return html`
    <g class="y-ticks">
      ${vertical.ticks.map(
        ({ value, text }) => html`
        <line x1=${left} x2=${left + room} y1=${y(value)} y2=${y(value)} />
        <text x=${left - 8} y=${y(value) + 4} text-anchor="end">${text}</text>`,
      )}
    </g>
    <g class="x-ticks">
      ${horizontal.ticks.map(
        ({ value, text }) => html`
        <text x=${x(value)} y=${floor + 18} text-anchor="middle">${text}</text>`,
      )}
    </g>
    <text x=${left + room / 2} y=${HEIGHT - 4} text-anchor="middle">${xName}</text>
    ${series.map(
      ({ kind, points, hasLine, hasDots }) => html`
      <g class=${kind}>
        ${hasLine && html`<polyline points=${points.map((p) => `${x(p.x)},${y(p.y)}`).join(" ")} />`}
        ${
          hasDots &&
          points.map(
            (point) => html`
          <circle cx=${x(point.x)} cy=${y(point.y)} r=${hasLine ? 3 : 5}>
            <title>${point.text}</title>
          </circle>`,
          )
        }
      </g>`,
    )}`;
}

export const Legend = ({ entries }) => html`
  <ul class="legend">${entries.map(({ name, kind }) => html`<li class=${kind}>${name}</li>`)}</ul>`;

// `bars` are {name, value, text, kind, low, high}. They start at 0, and may go below it.
// The scale goes at least up to `reach`, so that small figures can look small.
export function Bars({ bars, reach = 0 }) {
  const ends = bars.flatMap(({ value, low, high }) => [value, low ?? value, high ?? value]);
  const least = Math.min(0, ...ends);
  const span = Math.max(reach, ...ends) - least || 1;
  const between = (from, to) => ({
    left: `${(100 * (Math.min(from, to) - least)) / span}%`,
    width: `${(100 * Math.abs(to - from)) / span}%`,
  });
  return html`
    <ul class="bars">
      ${bars.map(
        ({ name, value, text, kind = "accent", low, high }) => html`
        <li class=${kind}>
          <span class="bar-name">${name}</span>
          <span class="track" aria-hidden="true">
            <span class="bar" style=${between(0, value)} />
            ${low != null && html`<span class="whisker" style=${between(low, high)} />`}
          </span>
          <span class="bar-value">${text}</span>
        </li>`,
      )}
    </ul>`;
}

// The keys of a bar for a figure and its standard error, which may be missing.
export function measured(value, error, asText) {
  if (error == null) return { value, text: asText(value) };
  const text = html`${asText(value)} <span class="faint unbroken">± ${error.toFixed(4)}</span>`;
  return { value, text, low: value - error, high: value + error };
}
