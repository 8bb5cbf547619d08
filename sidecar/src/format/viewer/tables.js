// The table of functions, and the callers and callees of one. Names only ever become text nodes.
import { paint } from './flame.js';

/** @typedef {import('./paths.js').Paths} Paths */
/** @typedef {import('./paths.js').Weights} Weights */

const MAX_ROWS = 500;

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(string | Node)} content
 */
export function element(tag, className, ...content) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...content);
  return made;
}

/** @param {string} colour */
export function swatch(colour) {
  const made = element('i', 'swatch');
  made.style.background = colour;
  return made;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function share(part, whole) {
  return `${((100 * part) / (whole || 1)).toFixed(2)}%`;
}

/** @param {number} weight */
export function amount(weight) {
  return Math.round(weight).toLocaleString('en');
}

/**
 * In a comparison, the change.
 * @param {Paths} paths
 * @param {Weights} weights
 */
function cells(paths, { before, after }) {
  const sign = paths.model.facts.scale !== null && after > before ? '+' : '';
  return [share(after - before, paths.root.after), amount(after - before)].map((text) => element('td', 'number', sign + text));
}

/**
 * @param {Paths} paths
 * @param {number} label
 * @param {Weights[]} columns
 * @param {(label: number) => void} choose
 */
function functionRow(paths, label, columns, choose) {
  const { name, kind } = paths.model.labels[label];
  const row = element('tr', '', ...columns.flatMap((weights) => cells(paths, weights)), element('td', '', swatch(paint(kind)), name));
  row.tabIndex = 0;
  row.onclick = () => choose(label);
  row.onkeydown = (event) => event.key === 'Enter' && choose(label);
  return row;
}

/**
 * @param {HTMLTableElement} table
 * @param {Paths} paths
 * @param {{zoom: import('./paths.js').FrameNode, matches: ?Uint8Array, sort: string}} view `sort` may start with `-`.
 * @param {{sort: (sort: string) => void, choose: (label: number) => void}} actions
 */
export function fillFunctions(table, paths, { zoom, matches, sort }, actions) {
  const { labels } = paths.model;
  const [column, isTurned] = [sort.replace('-', ''), sort.startsWith('-')];
  const rows = paths.tally(zoom).filter((row) => matches?.[row.label] ?? true);
  /** @param {(typeof rows)[0]} row */
  const size = (row) => {
    const { before, after } = column === 'total' ? row.total : row.own;
    return Math.abs(after - before);
  };
  const isText = column === 'name' || column === 'library';
  rows.sort((a, b) => (isText ? labels[a.label][column].localeCompare(labels[b.label][column]) : size(b) - size(a)) * (isTurned ? -1 : 1));
  const headings = [['self', 'Self'], ['total', 'Total'], ['name', 'Function'], ['library', 'Library']].map(([key, text], index) => {
    const heading = /** @type {HTMLTableCellElement} */ (element('th', index < 2 ? 'number' : '', text));
    heading.colSpan = index < 2 ? 2 : 1;
    heading.tabIndex = 0;
    heading.ariaSort = key !== column ? null : isTurned === isText ? 'descending' : 'ascending';
    heading.onclick = () => actions.sort(sort === key ? `-${key}` : key);
    heading.onkeydown = (event) => event.key === 'Enter' && heading.click();
    return heading;
  });
  table.rows[0].replaceChildren(...headings);
  table.tBodies[0].replaceChildren(
    ...rows.slice(0, MAX_ROWS).map(({ label, own, total }) => {
      const row = functionRow(paths, label, [own, total], actions.choose);
      row.append(element('td', '', labels[label].library));
      return row;
    }),
  );
  if (rows.length > MAX_ROWS) {
    const cell = table.tBodies[0].insertRow().insertCell();
    cell.colSpan = 6;
    cell.append(`and ${amount(rows.length - MAX_ROWS)} more, which a search finds`);
  }
}

/**
 * @param {HTMLElement} table
 * @param {Paths} paths
 * @param {{label: number, weights: Weights}[]} neighbours
 * @param {(label: number) => void} choose
 */
export function fillNeighbours(table, paths, neighbours, choose) {
  table.replaceChildren(...neighbours.slice(0, MAX_ROWS).map(({ label, weights }) => functionRow(paths, label, [weights], choose)));
}
