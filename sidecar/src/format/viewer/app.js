// The page's state, which lives in the URL's fragment, and its controls.
import { Flame, PALETTE, paint, paintChange } from './flame.js';
import { INLINED, KIND, Model, TIERS } from './model.js';
import { Paths } from './paths.js';
import { Strip } from './strip.js';
import { amount, element, fillFunctions, fillNeighbours, share, swatch } from './tables.js';

/** @typedef {import('./paths.js').FrameNode} FrameNode */

/** @param {string} id */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
const field = (id) => /** @type {HTMLInputElement} */ (part(id));

const model = new Model();
const { facts, labels } = model;
const isComparison = facts.scale !== null;

const DEFAULTS = {
  metric: '0',
  process: '',
  thread: '',
  period: '',
  threads: facts.threads ? '1' : '',
  reverse: facts.reverse ? '1' : '',
  'hide-native': '',
  'hide-kernel': '',
  // The rest does not change which stacks there are.
  zoom: '',
  search: '',
  table: '',
  sort: 'self',
  focus: '',
  dark: matchMedia('(prefers-color-scheme: dark)').matches ? '1' : '',
};
/** @typedef {typeof DEFAULTS} State */
const TOGGLES = /** @type {const} */ (['threads', 'reverse', 'hide-native', 'hide-kernel']);
const CHOICES = /** @type {const} */ (['metric', 'process', 'thread']);

/** @returns {State} */
const readState = () => ({ ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });
let state = readState();
const selectionKey = () => [...CHOICES, ...TOGGLES].map((key) => state[key]).concat(state.period).join('\n');

/** @returns {?[number, number]} */
function chosenPeriod() {
  const [from, until] = state.period.split('-').map(Number);
  return until > from && model.moments.length > 0 ? [from, until] : null;
}

const processKeys = facts.owners.map(([process, pid, , , program]) => (pid ? `${process} (${pid}) ${program}`.trim() : process));
const threadKeys = facts.owners.map(([, , thread, tid]) => (tid ? `${thread} (${tid})` : thread));

/** @param {number} row */
function wants(row) {
  const owner = model.owner[row];
  const isOfOwner = (!state.process || processKeys[owner] === state.process) && (!state.thread || threadKeys[owner] === state.thread);
  return isOfOwner && (isComparison || model.metric[row] === Number(state.metric));
}

function selectPaths() {
  const [threads, reverse, hideNative, hideKernel] = TOGGLES.map((key) => Boolean(state[key]));
  return new Paths(model, { wants, period: chosenPeriod(), threads, reverse, hideNative, hideKernel });
}

let paths = selectPaths();
let shownKey = selectionKey();
let zoom = paths.root;
const flame = new Flame(part('graph'), /** @type {HTMLCanvasElement} */ (part('flame')), part('extent'), paths);
const strip = new Strip(/** @type {HTMLCanvasElement} */ (part('strip')), model, (period) => update({ period: period?.join('-') ?? '' }));

/** @param {number} label */
const keyOf = (label) => Model.key(labels[label].name, labels[label].kind);
/** @param {number} label */
const showDetails = (label) => update({ focus: keyOf(label) });
/** @param {FrameNode} node */
const nameOf = (node) => labels[node.label]?.name ?? 'all';

/** @param {FrameNode} node */
function zoomTo(node) {
  const keys = [];
  for (let above = node; above.parent; above = above.parent) keys.push(keyOf(above.label));
  update({ zoom: keys.reverse().join(';') });
  flame.reveal(node);
}

/** As much of the path as there is under the present filters. */
function findZoom() {
  let node = paths.root;
  for (const key of state.zoom.split(';')) {
    node = paths.children(node).find((child) => child.label === model.labelIds.get(key)) ?? node;
  }
  return node;
}

/** @param {import('./paths.js').Weights} weights */
function describe({ before, after }) {
  const whole = paths.root.after;
  if (!isComparison) return `${amount(after)} ${facts.metrics[Number(state.metric)]?.[1] ?? ''} (${share(after, whole)})`;
  return `${share(before, whole)} before, ${share(after, whole)} after: ${after >= before ? '+' : ''}${share(after - before, whole)}`;
}

/** A search without capitals ignores case, and one that is no regular expression is taken as it is. */
function findMatches() {
  if (!state.search) return null;
  /** @type {(text: string) => boolean} */
  let test = (text) => text.includes(state.search);
  try {
    const pattern = new RegExp(state.search, /[A-Z]/.test(state.search) ? '' : 'i');
    test = (text) => pattern.test(text);
  } catch {
    // It is still being typed.
  }
  return Uint8Array.from(labels, ({ name }) => Number(test(name)));
}

function renderControls() {
  document.documentElement.classList.toggle('dark', Boolean(state.dark));
  for (const key of TOGGLES) part(key).ariaPressed = String(Boolean(state[key]));
  for (const key of [...CHOICES, /** @type {const} */ ('search')]) field(key).value = state[key];
  part('graph-tab').ariaPressed = String(!state.table);
  part('table-tab').ariaPressed = String(Boolean(state.table));
  part('graph').hidden = Boolean(state.table);
  part('functions').hidden = !state.table;
  const seconds = (chosenPeriod() ?? [0, facts.slices]).map((slice) => ((slice * facts.seconds) / facts.slices).toFixed(2));
  part('period').textContent = `${seconds.join(' – ')} s`;
  const kinds = new Set(labels.map(({ kind }) => kind));
  if (model.tierOf.some((tier, frame) => tier === INLINED && labels[model.labelOf[frame]].kind !== KIND.native)) kinds.add(PALETTE.length - 1);
  const ofChanges = [[1, 'New'], [0.3, 'Grown'], [0, 'Same'], [-0.3, 'Shrunk'], [-1, 'Vanished']].map(([change, name]) => [paintChange(Number(change)), `${name}`]);
  const ofKinds = [2, 3, 4, 6, 0, 1].filter((kind) => kinds.has(kind)).map((kind) => [paint(kind), PALETTE[kind][0]]);
  part('legend').replaceChildren(...(isComparison ? ofChanges : ofKinds).map(([colour, name]) => element('span', '', swatch(colour), name)));
}

function renderDetails() {
  const label = model.labelIds.get(state.focus);
  part('details').hidden = label === undefined;
  if (label === undefined) return;
  const row = paths.tally(paths.root).find((found) => found.label === label);
  part('focus').textContent = labels[label].name;
  part('focus-weights').textContent = row ? `Total ${describe(row.total)}, self ${describe(row.own)}` : 'Not in this selection';
  fillNeighbours(part('callers'), paths, paths.neighbours(label, -1), showDetails);
  fillNeighbours(part('callees'), paths, paths.neighbours(label, 1), showDetails);
}

function render() {
  if (selectionKey() !== shownKey) {
    [paths, shownKey] = [selectPaths(), selectionKey()];
    [flame.paths, flame.current] = [paths, null];
  }
  zoom = findZoom();
  flame.matches = findMatches();
  renderControls();
  renderDetails();
  part('status').textContent = `${nameOf(zoom)}: ${describe(zoom)}`;
  part('matched').textContent = flame.matches ? `Matched ${describe(paths.matched(zoom, flame.matches))}` : '';
  strip.period = chosenPeriod();
  strip.count(wants);
  strip.draw();
  if (state.table) {
    const table = /** @type {HTMLTableElement} */ (part('functions').firstElementChild);
    fillFunctions(table, paths, { zoom, matches: flame.matches, sort: state.sort }, { sort: (sort) => update({ sort }), choose: showDetails });
  } else {
    flame.layOut(zoom);
    flame.draw();
  }
}

/** @param {Partial<State>} changes */
function update(changes) {
  Object.assign(state, changes);
  const differing = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[/** @type {keyof State} */ (key)]);
  const fragment = `#${new URLSearchParams(differing)}`;
  // The back button undoes a zoom, and not each letter of a search.
  if ('zoom' in changes && fragment !== location.hash) history.pushState(null, '', fragment);
  else history.replaceState(null, '', fragment);
  render();
}

/** @param {'table' | 'dark' | (typeof TOGGLES)[number]} key */
function toggle(key) {
  update({ [key]: state[key] ? '' : '1', ...(key === 'reverse' && { zoom: '' }) });
}

/** @param {MouseEvent} event */
function showTooltip(event) {
  const [tooltip, node] = [part('tooltip'), flame.nodeAt(event)];
  tooltip.hidden = !node;
  if (!node) return;
  const { kind, library } = labels[node.label] ?? { kind: KIND.marker, library: '' };
  const hasTiers = kind === KIND.java || kind === KIND.javascript || node.tiers[INLINED] > 0;
  const tiers = node.tiers.flatMap((weight, tier) => (hasTiers && weight > 0 ? [`${TIERS[tier]} ${share(weight, node.both)}`] : []));
  const own = paths.children(node).reduce((rest, child) => rest - child.both, node.both);
  const lines = [describe(node), !isComparison && !state.reverse && `self ${share(own, paths.root.both)}`, tiers.join(', '), library];
  tooltip.replaceChildren(element('b', '', nameOf(node)), lines.filter(Boolean).join('\n'));
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 8))}px`;
  tooltip.style.top = `${event.clientY + (event.clientY + tooltip.offsetHeight + 24 > innerHeight ? -tooltip.offsetHeight - 8 : 18)}px`;
}

const reset = () => update({ zoom: '', search: '', period: '', focus: '' });
const showKeys = () => /** @type {HTMLDialogElement} */ (part('keys')).showModal();

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  const isTyping = target instanceof HTMLInputElement || target instanceof HTMLSelectElement;
  if (event.ctrlKey || event.metaKey || event.altKey || part('keys').hasAttribute('open')) return;
  if (isTyping) {
    if (key === 'Escape' || key === 'Enter') part('flame').focus();
    return;
  }
  const current = flame.current ?? zoom;
  const move = () => {
    flame.current = flame.neighbour(current, key) ?? current;
    part('status').textContent = `${nameOf(flame.current)}: ${describe(flame.current)}`;
    part('flame').focus({ preventScroll: true });
    flame.reveal(flame.current);
    flame.draw();
  };
  /** @type {Record<string, (() => unknown) | false>} */
  const actions = {
    '/': () => field('search').select(),
    '?': showKeys,
    Escape: reset,
    Enter: target === part('flame') && (() => zoomTo(current)),
    Backspace: () => zoomTo(zoom.parent ?? zoom),
    c: () => current.parent && showDetails(current.label),
    d: () => toggle('dark'),
    k: () => toggle('hide-kernel'),
    n: () => toggle('hide-native'),
    r: () => toggle('reverse'),
    t: () => toggle('table'),
  };
  const action = key.startsWith('Arrow') ? !state.table && move : actions[key];
  if (!action) return;
  event.preventDefault();
  action();
}

/**
 * Offers the owners' keys, heaviest first.
 * @param {'process' | 'thread'} id
 * @param {string} all
 * @param {string[]} keys
 */
function offer(id, all, keys) {
  /** @type {Map<string, number>} */
  const weights = new Map();
  model.owner.forEach((owner, row) => weights.set(keys[owner], (weights.get(keys[owner]) ?? 0) + model.weight[row]));
  const sorted = [...weights].filter(([key]) => key).sort((a, b) => b[1] - a[1]).slice(0, 5000);
  part(id).append(new Option(all, ''), ...sorted.map(([key]) => new Option(key, key)));
  part(id).hidden = sorted.length < 2;
}

part('title').textContent = facts.title;
part('headline').textContent = facts.summary[0] ?? `${amount(facts.rowCount)} stacks`;
part('notes').textContent = facts.summary.slice(1).join('\n') || 'There is nothing more to say of this profile.';
part('activity').hidden = model.moments.length === 0;
part('threads').hidden = threadKeys.every((key) => !key);
part('metric').append(...facts.metrics.map(([name], index) => new Option(name, String(index))));
part('metric').hidden = facts.metrics.length < 2 || isComparison;
offer('process', 'All processes', processKeys);
offer('thread', 'All threads', threadKeys);

for (const key of TOGGLES) part(key).onclick = () => toggle(key);
for (const key of CHOICES) part(key).onchange = () => update({ [key]: field(key).value });
part('search').oninput = () => update({ search: field('search').value });
part('graph-tab').onclick = () => update({ table: '' });
part('table-tab').onclick = () => update({ table: '1' });
part('theme').onclick = () => toggle('dark');
part('close').onclick = () => update({ focus: '' });
part('reset').onclick = reset;
part('help').onclick = showKeys;
part('keys').onclick = () => /** @type {HTMLDialogElement} */ (part('keys')).close();
part('flame').onmousemove = showTooltip;
part('flame').onmouseleave = () => (part('tooltip').hidden = true);
part('flame').onclick = (event) => {
  const node = flame.nodeAt(event);
  if (node) zoomTo((flame.current = node));
};
part('flame').oncontextmenu = (event) => {
  const node = flame.nodeAt(event);
  if (!node?.parent) return;
  event.preventDefault();
  showDetails(node.label);
};
addEventListener('keydown', onKey);
addEventListener('resize', render);
addEventListener('popstate', () => {
  state = readState();
  render();
});
render();
