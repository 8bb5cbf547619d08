// The page's controls, and what they show.
import { COLLECTION_COLOUR, STALL_COLOUR } from './charts.js';
import { Flame, PALETTE, paint, paintChange } from './flame.js';
import { INLINED, KIND, Model, TIERS } from './model.js';
import { Paths } from './paths.js';
import { Search, exactly } from './search.js';
import { Address, CHOICES, TOGGLES } from './state.js';
import { fillFunctions, fillNeighbours } from './tables.js';
import { amountWithNoun, duration, element, part, share, showTooltip, swatch } from './text.js';
import { Timeline } from './timeline.js';
import { Times } from './times.js';

/** @typedef {import('./paths.js').FrameNode} FrameNode */

const MAX_CHOICES = 5000;
const MAX_LANES = 100;
/** A step to a match zooms in until that has this part of the width. */
const LEAST_MATCH_WIDTH = 0.1;

/** @param {string} id */
const field = (id) => /** @type {HTMLInputElement} */ (part(id));

const model = new Model();
const times = new Times(model);
const { facts, labels } = model;
const isComparison = facts.scale !== null;
const address = new Address(facts);
const { state } = address;

const noun = () => facts.metrics[Number(state.metric)]?.[1] ?? '';
const processKeys = facts.owners.map(([process, pid, , , program]) => (pid ? `${process} (${pid}) ${program}`.trim() : process));
const threadKeys = facts.owners.map(([, , thread, tid]) => (tid ? `${thread} (${tid})` : thread));

/** @returns {?import('./times.js').Period} */
function chosenPeriod() {
  const [from, until] = state.period.split('-').map(Number);
  return until > from && times.areKnown ? [from, until] : null;
}

/** @param {number} row */
const isOfMetric = (row) => isComparison || model.metric[row] === Number(state.metric);
/** @param {number} row */
const isOfProcess = (row) => isOfMetric(row) && (!state.process || processKeys[model.owner[row]] === state.process);
/** @param {number} row */
const wants = (row) => isOfProcess(row) && (!state.thread || threadKeys[model.owner[row]] === state.thread);

function selectPaths() {
  const [threads, reverse, hideNative, hideKernel] = TOGGLES.map((key) => Boolean(state[key]));
  return new Paths(model, { wants, weights: times.weightsIn(chosenPeriod()), threads, reverse, hideNative, hideKernel });
}

let paths = selectPaths();
let shownKey = address.selectionKey();
let zoom = paths.root;
let offeredKey = '';
/** @type {string[]} Those of the chosen process, heaviest first. */
let threads = [];
const flame = new Flame(part('graph'), /** @type {HTMLCanvasElement} */ (part('flame')), part('extent'), paths);
/** @param {?import('./times.js').Period} period */
const spellPeriod = (period) => period?.map((time) => time.toFixed(6)).join('-') ?? '';
const timeline = new Timeline(times, {
  period: (period, isStep) => update({ period: spellPeriod(period) }, isStep),
  pause: (period, isStall) => {
    // A stall that is spent off the CPU has no samples on it.
    const stalls = facts.metrics.findIndex(([name]) => name === 'stall');
    const shows = isStall && stalls >= 0 && facts.metrics[Number(state.metric)][0] !== 'wall';
    update({ period: spellPeriod(period), metric: shows ? String(stalls) : state.metric });
  },
  thread: (key) => update({ thread: key === state.thread ? '' : key }),
});

/** @param {number} label */
const keyOf = (label) => Model.key(labels[label].name, labels[label].kind);
/** @param {FrameNode} node */
const nameOf = (node) => labels[node.label]?.name ?? 'all';

/**
 * The node and its ancestors, without the root.
 * @param {FrameNode} node
 */
function lineage(node) {
  const nodes = [];
  for (let above = node; above.parent; above = above.parent) nodes.push(above);
  return nodes;
}

/** @param {FrameNode} node */
function zoomTo(node, isStep = false) {
  update({ table: '', zoom: lineage(node).map(({ label }) => keyOf(label)).reverse().join(';') }, isStep);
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
  const { whole } = paths;
  if (!isComparison) return `${amountWithNoun(after, noun())} (${share(after, whole)})`;
  return `${share(before, whole)} before, ${share(after, whole)} after: ${after >= before ? '+' : ''}${share(after - before, whole)}`;
}

/** @param {FrameNode} node */
function moveTo(node) {
  flame.current = node;
  part('status').textContent = `${nameOf(node)}: ${describe(node)}`;
  flame.reveal(node);
  flame.draw();
}

/** @param {-1 | 1} direction */
function stepToMatch(direction) {
  const node = flame.search?.step(direction);
  if (!node) return;
  const around = [...lineage(node), paths.root].findLast((above) => node.both >= LEAST_MATCH_WIDTH * above.both);
  zoomTo(around ?? node, Boolean(flame.search?.position));
  flame.bringUp(node);
  moveTo(node);
}

/** @param {number} label */
function showInGraph(label) {
  update({ table: '', search: exactly(labels[label].name) });
  stepToMatch(1);
  part('flame').focus({ preventScroll: true });
}

/** @param {number} label */
const showDetails = (label) => update({ focus: keyOf(label) });
const tableContext = () => ({ paths, noun: noun(), choose: showDetails, show: showInGraph });

/**
 * Offers the owners' keys, and returns them, heaviest first.
 * @param {'process' | 'thread'} id
 * @param {string} all
 * @param {string[]} keys
 * @param {(row: number) => boolean} counts
 */
function offer(id, all, keys, counts) {
  /** @type {Map<string, number>} */
  const weights = new Map(state[id] ? [[state[id], 0]] : []);
  for (const [row, owner] of model.owner.entries()) {
    if (keys[owner] && counts(row)) weights.set(keys[owner], (weights.get(keys[owner]) ?? 0) + model.weight[row]);
  }
  const sorted = [...weights].sort((a, b) => b[1] - a[1]).slice(0, MAX_CHOICES).map(([key]) => key);
  part(id).replaceChildren(new Option(all, ''), ...sorted.map((key) => new Option(key, key)));
  part(id).hidden = new Set(keys).size < 2;
  return sorted;
}

function renderLegend() {
  const kinds = new Set(labels.map(({ kind }) => kind));
  if (model.tierOf.some((tier, frame) => tier === INLINED && labels[model.labelOf[frame]].kind !== KIND.native)) kinds.add(PALETTE.length - 1);
  /** @type {[name: string, before: number, after: number][]} */
  const changes = [['New', 0, 1], ['Grown', 0.7, 1], ['Same', 1, 1], ['Shrunk', 1, 0.7], ['Vanished', 1, 0]];
  const ofChanges = changes.map(([name, before, after]) => [paintChange({ before, after }), name]);
  const ofKinds = [2, 3, 4, 6, 0, 1, 5].filter((kind) => kinds.has(kind)).map((kind) => [paint(kind), PALETTE[kind][0]]);
  part('legend').replaceChildren(...(isComparison ? ofChanges : ofKinds).map(([colour, name]) => element('span', '', swatch(colour), name)));
}

function renderControls() {
  document.documentElement.classList.toggle('dark', Boolean(state.dark));
  if (offeredKey !== `${state.metric} ${state.process}`) {
    offeredKey = `${state.metric} ${state.process}`;
    offer('process', 'All processes', processKeys, isOfMetric);
    threads = offer('thread', 'All threads', threadKeys, isOfProcess);
  }
  for (const key of TOGGLES) part(key).ariaPressed = String(Boolean(state[key]));
  for (const key of [...CHOICES, /** @type {const} */ ('search')]) field(key).value = state[key];
  part('graph-tab').ariaPressed = String(!state.table);
  part('table-tab').ariaPressed = String(Boolean(state.table));
  part('graph').hidden = Boolean(state.table);
  part('functions').hidden = !state.table;
  renderLegend();
}

function renderSearch() {
  if (flame.search?.text !== state.search || flame.search.paths !== paths) flame.search = state.search ? new Search(paths, state.search) : null;
  const { search } = flame;
  part('matched').textContent = search ? `Matched ${describe(search.weightIn(zoom))}` : '';
  part('steps').hidden = !search;
  part('position').textContent = search && search.position >= 0 ? `${search.position + 1} of ${search.places().length}` : '';
}

function renderDetails() {
  const label = model.labelIds.get(state.focus);
  part('details').hidden = label === undefined;
  if (label === undefined) return;
  const row = paths.tally(zoom).find((found) => found.label === label);
  part('focus').textContent = labels[label].name;
  part('focus-weights').textContent = row ? `Total ${describe(row.total)}, self ${describe(row.own)}` : 'Not in this selection';
  part('show').onclick = () => showInGraph(label);
  part('copy-focus').onclick = () => copy(labels[label].name);
  fillNeighbours(part('callers'), tableContext(), paths.neighbours(zoom, label, -1));
  fillNeighbours(part('callees'), tableContext(), paths.neighbours(zoom, label, 1));
}

function renderTime() {
  const lanes = threads.slice(0, MAX_LANES);
  const laneOfOwner = threadKeys.map((key) => lanes.indexOf(key));
  const pid = facts.owners[processKeys.indexOf(state.process)]?.[1];
  const pauses = facts.pauses.filter((pause) => !state.process || pause.pid === pid);
  const key = [...CHOICES.map((choice) => state[choice]), state.panel, innerWidth].join('\n');
  /** @param {number} row */
  const laneOf = (row) => (isOfProcess(row) ? laneOfOwner[model.owner[row]] : -1);
  timeline.show({ key, panel: state.panel, noun: noun(), wants, lanes, laneOf, pauses }, chosenPeriod());
}

/** Returns what to say if there is nothing to show. */
function renderStacks() {
  const nothing = facts.rowCount === 0 ? 'This profile has no samples.' : 'No sample is in this selection. Widen the period, or choose all threads.';
  if (state.table) {
    const table = /** @type {HTMLTableElement} */ (part('functions').firstElementChild);
    const view = { zoom, matches: flame.search?.matches ?? null, sort: state.sort };
    if (fillFunctions(table, tableContext(), view, (sort) => update({ sort })) === 0 && paths.whole > 0) return 'No function matches the search.';
  } else {
    flame.layOut(zoom);
    flame.draw();
  }
  return paths.whole > 0 ? '' : nothing;
}

function render() {
  const focused = /** @type {HTMLElement} */ (document.activeElement);
  const focusedIn = focused.closest('#functions, #details');
  if (address.selectionKey() !== shownKey) {
    paths = selectPaths();
    shownKey = address.selectionKey();
    flame.paths = paths;
    flame.current = null;
  }
  const earlierZoom = zoom;
  zoom = findZoom();
  renderControls();
  renderSearch();
  renderDetails();
  if (times.areKnown) renderTime();
  part('empty').textContent = renderStacks();
  if (zoom !== earlierZoom) {
    if (flame.current && !lineage(flame.current).includes(zoom)) flame.current = zoom;
    flame.bringUp(zoom);
    flame.draw();
  }
  part('status').textContent = `${nameOf(zoom)}: ${describe(zoom)}`;
  // Its table has been filled anew.
  if (focusedIn && !focused.isConnected) {
    const same = focusedIn.querySelector(`[data-key="${focused.dataset.key}"]`) ?? focusedIn.querySelector('tr[data-key]');
    /** @type {HTMLElement} */ (same ?? part('close')).focus({ preventScroll: true });
  }
}

/** @param {Partial<import('./state.js').State>} changes */
function update(changes, isStep = false) {
  address.change(changes, isStep);
  render();
}

/** @param {'table' | 'dark' | (typeof TOGGLES)[number]} key */
function toggle(key) {
  update({ [key]: state[key] ? '' : '1', ...(key === 'reverse' && { zoom: '' }) });
}

/**
 * `navigator.clipboard` is missing on a page that has come by plain HTTP.
 * @param {string} text
 */
function copy(text) {
  /** @param {ClipboardEvent} event */
  const fill = (event) => {
    event.clipboardData?.setData('text/plain', text);
    event.preventDefault();
    part('status').textContent = `Copied ${text.replaceAll('\n', ' < ')}`;
  };
  document.addEventListener('copy', fill, { once: true });
  document.execCommand('copy');
}

const copyName = () => copy(nameOf(flame.current ?? zoom));
function copyStack() {
  const names = lineage(flame.current ?? zoom).map(nameOf);
  copy((state.reverse ? names.reverse() : names).join('\n'));
}

/** @param {MouseEvent} event */
function describeFrame(event) {
  const node = flame.nodeAt(event);
  if (!node) return showTooltip(event);
  const { kind, library } = labels[node.label] ?? { kind: KIND.marker, library: '' };
  const hasTiers = !isComparison && (kind === KIND.java || kind === KIND.javascript || node.tiers[INLINED] > 0);
  const tiers = node.tiers.flatMap((weight, tier) => (hasTiers && weight > 0 ? [`${TIERS[tier]} ${share(weight, node.both)}`] : []));
  const own = paths.children(node).reduce((rest, child) => rest - child.both, node.both);
  const self = isComparison || state.reverse ? '' : `self ${share(Math.max(0, own), paths.whole)}`;
  return showTooltip(event, nameOf(node), [describe(node), self, tiers.join(', '), library]);
}

/** Undoes one thing. */
function undoOne() {
  const key = /** @type {const} */ (['search', 'focus', 'zoom', 'period']).find((own) => state[own]);
  if (key) update({ [key]: '' });
}

const showKeys = () => /** @type {HTMLDialogElement} */ (part('keys')).showModal();

/**
 * What a key does, where the focus is.
 * @param {KeyboardEvent} event
 * @returns {(() => unknown) | false | undefined}
 */
function actionOf({ key, target, shiftKey }) {
  if (key === 'Escape') return target === part('search') && !state.search ? () => part('flame').focus() : undoOne;
  if (target === part('search')) return key === 'Enter' && (() => stepToMatch(shiftKey ? -1 : 1));
  if (target instanceof HTMLSelectElement) return false;
  const current = flame.current ?? zoom;
  if (key.startsWith('Arrow')) {
    const isInGraph = !state.table && (target === part('flame') || target === document.body || target instanceof HTMLButtonElement);
    return isInGraph && (() => {
      part('flame').focus({ preventScroll: true });
      moveTo(flame.neighbour(current, key) ?? current);
    });
  }
  const row = target instanceof HTMLElement && target.matches(':is(#functions, #details) tr') ? Number(target.dataset.key) : null;
  return {
    '/': () => field('search').select(),
    '?': showKeys,
    '.': () => stepToMatch(1),
    ',': () => stepToMatch(-1),
    Enter: target === part('flame') && (() => zoomTo(current)),
    Backspace: () => zoomTo(zoom.parent ?? zoom),
    c: () => current.parent && showDetails(current.label),
    d: () => toggle('dark'),
    g: row !== null && (() => showInGraph(row)),
    k: () => toggle('hide-kernel'),
    n: () => toggle('hide-native'),
    r: () => toggle('reverse'),
    s: copyStack,
    t: () => toggle('table'),
    y: row === null ? copyName : () => copy(labels[row].name),
  }[key];
}

function renderHeading() {
  const date = facts.start && new Date(1000 * facts.start).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'long' });
  const stalls = facts.pauses.filter(({ isStall }) => isStall).length;
  part('title').textContent = facts.title;
  part('origin').textContent = [facts.host && `on ${facts.host}`, date, facts.seconds && duration(facts.seconds)].filter(Boolean).join(' · ');
  part('headline').textContent = facts.summary[0] ?? amountWithNoun(facts.rowCount, 'stacks');
  part('notes').textContent = facts.summary.slice(1).join('\n') || 'There is nothing more to say of this profile.';
  part('activity').hidden = !times.areKnown;
  part('marks').hidden = facts.pauses.length === 0;
  part('marks-legend').hidden = facts.pauses.length === 0;
  if (stalls > 0) part('marks-legend').append(swatch(STALL_COLOUR), 'Stall ');
  if (facts.pauses.some(({ isCollection }) => isCollection)) part('marks-legend').append(swatch(COLLECTION_COLOUR), 'GC');
  part('stalls-tab').textContent = `Stalls (${stalls})`;
  part('stalls-tab').hidden = stalls === 0;
  for (const id of ['threads', 'lanes-tab']) part(id).hidden = threadKeys.every((key) => !key);
  part('metric').append(...facts.metrics.map(([name], index) => new Option(name, String(index))));
  part('metric').hidden = facts.metrics.length < 2 || isComparison;
}

for (const key of TOGGLES) part(key).onclick = () => toggle(key);
for (const key of CHOICES) part(key).onchange = () => update({ [key]: field(key).value, ...(key === 'process' && { thread: '' }) });
for (const panel of ['heat', 'lanes', 'stalls']) part(`${panel}-tab`).onclick = () => update({ panel: state.panel === panel ? '' : panel });
part('search').oninput = () => update({ search: field('search').value });
part('previous').onclick = () => stepToMatch(-1);
part('next').onclick = () => stepToMatch(1);
part('graph-tab').onclick = () => update({ table: '' });
part('table-tab').onclick = () => update({ table: '1' });
part('theme').onclick = () => toggle('dark');
part('close').onclick = () => update({ focus: '' });
part('copy-name').onclick = copyName;
part('copy-stack').onclick = copyStack;
part('reset').onclick = () => update({ zoom: '', search: '', period: '', focus: '' });
part('help').onclick = showKeys;
part('keys').onclick = () => /** @type {HTMLDialogElement} */ (part('keys')).close();
part('flame').onmousemove = describeFrame;
part('flame').onmouseleave = (event) => showTooltip(event);
part('flame').onfocus = () => {
  flame.current ??= zoom;
  flame.draw();
};
part('flame').onclick = (event) => {
  const node = flame.nodeAt(event);
  if (!node) return;
  flame.current = node;
  zoomTo(node);
};
part('flame').oncontextmenu = (event) => {
  const node = flame.nodeAt(event);
  if (!node?.parent) return;
  event.preventDefault();
  flame.current = node;
  showDetails(node.label);
};
addEventListener('keydown', (event) => {
  const isForUs = !event.ctrlKey && !event.metaKey && !event.altKey && !event.defaultPrevented && !part('keys').hasAttribute('open');
  const action = isForUs && actionOf(event);
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener('resize', render);
addEventListener('popstate', () => {
  address.read();
  render();
});
renderHeading();
render();
