// What the page shows. It lives in the URL's fragment, so that a link keeps it and Back undoes a change.

/** From so many seconds on, a heat map has enough columns to be worth its room. */
const HEAT_FROM = 10;
/** Changes of only these are not worth a step of the history. */
const PASSING = ['search', 'sort', 'dark', 'panel'];

export const TOGGLES = /** @type {const} */ (['threads', 'reverse', 'hide-native', 'hide-kernel']);
export const CHOICES = /** @type {const} */ (['metric', 'process', 'thread']);

/** @param {import('./model.js').Facts} facts */
function defaultsFor(facts) {
  const usualPanel = facts.seconds >= HEAT_FROM ? 'heat' : '';
  return {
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
    panel: facts.pauses.some(({ isStall }) => isStall) ? 'stalls' : usualPanel,
    dark: matchMedia('(prefers-color-scheme: dark)').matches ? '1' : '',
  };
}

/** @typedef {Record<keyof ReturnType<typeof defaultsFor>, string>} State */

export class Address {
  /** @param {import('./model.js').Facts} facts */
  constructor(facts) {
    /** @type {State} */
    this.defaults = defaultsFor(facts);
    this.state = { ...this.defaults };
    this.read();
  }

  read() {
    Object.assign(this.state, this.defaults, Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
  }

  /**
   * @param {Partial<State>} changes
   * @param {boolean} isStep Whether it only goes on with the last change.
   */
  change(changes, isStep) {
    Object.assign(this.state, changes);
    const differing = Object.entries(this.state).filter(([key, value]) => value !== this.defaults[/** @type {keyof State} */ (key)]);
    const fragment = `#${new URLSearchParams(differing)}`;
    const isPassing = isStep || Object.keys(changes).every((key) => PASSING.includes(key));
    if (isPassing || fragment === (location.hash || '#')) history.replaceState(null, '', fragment);
    else history.pushState(null, '', fragment);
  }

  /** It changes when the stacks on show do. */
  selectionKey() {
    return [...CHOICES, ...TOGGLES].map((key) => this.state[key]).concat(this.state.period).join('\n');
  }
}
