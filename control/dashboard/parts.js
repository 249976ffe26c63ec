// What the views are made of. Text only ever becomes a text node.

/** @typedef {Node | string} Content */

/**
 * @param {string} tag
 * @param {string} className
 * @param {...Content} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const TONES = {
  good: ["healthy", "reachable", "running", "ready", "issued", "direct"],
  bad: ["down", "failed", "unreachable", "none", "firing"],
  quiet: ["sleeping", "external", "scaled-down"],
};

/**
 * A state in its colour, and what there is to say about it.
 * @param {string} word
 * @param {string} [reason]
 */
export function state(word, reason) {
  const tone = Object.entries(TONES).find(([, words]) => words.includes(word))?.[0] ?? "wait";
  const why = reason ? [element("span", "quiet", ` ${reason}`)] : [];
  return element("div", "", element("span", `mark ${tone}`, word), ...why);
}

/**
 * @param {string[]} headings
 * @param {Content[][]} rows
 */
export function table(headings, rows) {
  if (rows.length === 0) return element("p", "quiet", "There are none.");
  /** @type {(content: Content, column: number) => HTMLElement} */
  const cell = (content, column) => {
    const made = element("td", "", content);
    made.dataset.label = headings[column];
    // A word this long would make the table wider than the page.
    made.classList.toggle("long", /\S{32}/.test(made.textContent ?? ""));
    return made;
  };
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  const body = rows.map((row) => element("tr", "", ...row.map(cell)));
  return element("table", "", element("thead", "", head), element("tbody", "", ...body));
}

/**
 * From zero to the largest of the values.
 * @param {number[]} values
 * @param {string} [tone]
 */
export function plot(values, tone = "") {
  /** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const [most, width] = [Math.max(...values, 0) || 1, Math.max(values.length - 1, 1)];
  const points = values.map((value, index) => `${index},${(98 - (94 * value) / most).toFixed(1)}`).join(" ");
  const viewBox = `0 0 ${width} 100`;
  const svg = shape("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": "true", class: tone });
  svg.append(shape("polygon", { points: `0,100 ${points} ${width},100` }), shape("polyline", { points }));
  return svg;
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString(undefined, { maximumFractionDigits: value < 10 ? 1 : 0 });
}
