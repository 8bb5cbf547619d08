// The table of functions, the callers and callees of one, and the list of stalls.
import { paint, paintChange } from './flame.js';
import { amount, duration, element, share, swatch } from './text.js';

/** @typedef {import('./paths.js').Paths} Paths */
/** @typedef {import('./paths.js').Weights} Weights */
/** @typedef {{paths: Paths, noun: string, choose: (label: number) => void, show: (label: number) => void}} TableContext */

const MAX_ROWS = 500;

/**
 * Makes a row or a heading act on a click and on Enter. Its key finds it again after its table has been filled anew.
 * @param {HTMLElement} made
 * @param {string} key
 * @param {() => void} act
 */
function actOn(made, key, act) {
  made.dataset.key = key;
  made.tabIndex = made.tagName === 'TH' ? 0 : -1;
  made.addEventListener('click', act);
  made.addEventListener('keydown', (event) => {
    const next = { ArrowDown: made.nextElementSibling, ArrowUp: made.previousElementSibling }[event.key];
    if (event.key === 'Enter') act();
    else if (next instanceof HTMLTableRowElement && next.dataset.key) next.focus();
    else return;
    event.preventDefault();
  });
  return made;
}

/**
 * Tab stops at one row of a table, and the arrows go on from there.
 * @param {HTMLElement} body
 * @param {HTMLElement[]} rows
 */
function fillRows(body, rows) {
  body.replaceChildren(...rows);
  if (rows.length > 0) rows[0].tabIndex = 0;
  for (const row of rows) {
    row.addEventListener('focus', () => {
      for (const other of rows) other.tabIndex = other === row ? 0 : -1;
    });
  }
}

/**
 * @param {TableContext} context
 * @param {Weights} weights
 */
function changeCell({ paths }, { before, after }) {
  return element('td', 'number', (after > before ? '+' : '') + share(after - before, paths.whole));
}

/**
 * @param {TableContext} context
 * @param {Weights} weights
 */
function cells({ paths, noun }, { before, after }) {
  if (paths.model.facts.scale !== null) return [before, after].map((side) => element('td', 'number', share(side, paths.whole)));
  return [element('td', 'number', share(after, paths.whole)), element('td', 'number wide', amount(after, noun))];
}

/**
 * @param {TableContext} context
 * @param {number} label
 * @param {Weights} total
 * @param {HTMLElement[]} numbers
 */
function functionRow({ paths, choose, show }, label, total, numbers) {
  const { name, kind } = paths.model.labels[label];
  const isComparison = paths.model.facts.scale !== null;
  const nameCell = element('td', 'name', swatch(isComparison ? paintChange(total) : paint(kind)), name);
  if (isComparison && total.before * total.after === 0) nameCell.append(element('small', '', total.after > 0 ? 'new' : 'vanished'));
  const row = actOn(element('tr', '', ...numbers, nameCell), String(label), () => choose(label));
  // The first click has filled the table anew, so no row would get a `dblclick`.
  row.addEventListener('click', (event) => {
    if (event.detail === 2) show(label);
  });
  return row;
}

/** @typedef {{label: number, own: Weights, total: Weights}} Tally */
/** @type {Record<string, (row: Tally) => number>} */
const SIZES = {
  self: ({ own }) => Math.abs(own.after - own.before),
  total: ({ total }) => Math.abs(total.after - total.before),
  before: ({ total }) => total.before,
  after: ({ total }) => total.after,
};

/**
 * @param {string} sort
 * @param {(sort: string) => void} sortBy
 * @param {boolean} isComparison
 */
function headings(sort, sortBy, isComparison) {
  const [column, isTurned] = [sort.replace('-', ''), sort.startsWith('-')];
  const columns = isComparison
    ? [['self', 'Self change', 'number'], ['total', 'Total change', 'number'], ['before', 'Before', 'number'], ['after', 'After', 'number'], ['name', 'Function', '']]
    : [['self', 'Self', 'number'], ['', '', 'wide'], ['total', 'Total', 'number'], ['', '', 'wide'], ['name', 'Function', ''], ['library', 'Library', 'wide']];
  return columns.map(([key, text, className]) => {
    const heading = element('th', className, text);
    if (key === column) heading.ariaSort = isTurned === (key in SIZES) ? 'ascending' : 'descending';
    return key ? actOn(heading, key, () => sortBy(sort === key ? `-${key}` : key)) : heading;
  });
}

/**
 * Returns how many functions there are.
 * @param {HTMLTableElement} table
 * @param {TableContext} context
 * @param {{zoom: import('./paths.js').FrameNode, matches: ?Uint8Array, sort: string}} view `sort` may start with `-`.
 * @param {(sort: string) => void} sortBy
 */
export function fillFunctions(table, context, { zoom, matches, sort }, sortBy) {
  const { labels, facts } = context.paths.model;
  const [column, direction] = [sort.replace('-', ''), sort.startsWith('-') ? -1 : 1];
  const rows = context.paths.tally(zoom).filter((row) => matches?.[row.label] ?? true);
  if (column === 'name' || column === 'library') {
    rows.sort((a, b) => labels[a.label][column].localeCompare(labels[b.label][column]) * direction);
  } else {
    const size = SIZES[Object.hasOwn(SIZES, column) ? column : 'self'];
    rows.sort((a, b) => (size(b) - size(a)) * direction);
  }
  table.rows[0].replaceChildren(...headings(sort, sortBy, facts.scale !== null));
  /** @param {Tally} tally */
  const rowOf = ({ label, own, total }) => {
    if (facts.scale !== null) return functionRow(context, label, total, [changeCell(context, own), changeCell(context, total), ...cells(context, total)]);
    const row = functionRow(context, label, total, [...cells(context, own), ...cells(context, total)]);
    row.append(element('td', 'wide', labels[label].library));
    return row;
  };
  fillRows(table.tBodies[0], rows.slice(0, MAX_ROWS).map(rowOf));
  if (rows.length > MAX_ROWS) {
    const cell = table.tBodies[0].insertRow().insertCell();
    cell.colSpan = 6;
    cell.append(`and ${amount(rows.length - MAX_ROWS, '')} more, which a search finds`);
  }
  return rows.length;
}

/**
 * @param {HTMLElement} table
 * @param {TableContext} context
 * @param {{label: number, weights: Weights}[]} neighbours
 */
export function fillNeighbours(table, context, neighbours) {
  fillRows(table, neighbours.slice(0, MAX_ROWS).map(({ label, weights }) => functionRow(context, label, weights, cells(context, weights))));
}

/**
 * The longest, in the order of time.
 * @param {HTMLElement} body
 * @param {import('./model.js').Pause[]} stalls
 * @param {(stall: import('./model.js').Pause) => void} choose
 */
export function fillStalls(body, stalls, choose) {
  const longest = stalls.toSorted((a, b) => b.length - a.length).slice(0, MAX_ROWS);
  const rows = longest.sort((a, b) => a.from - b.from).map((stall) => {
    const numbers = [`${stall.from.toFixed(3)} s`, duration(stall.length)].map((text) => element('td', 'number', text));
    const row = element('tr', '', ...numbers, element('td', 'wide', stall.kind), element('td', 'name', stall.culprit));
    return actOn(row, `${stall.pid} ${stall.from}`, () => choose(stall));
  });
  fillRows(body, rows);
}
