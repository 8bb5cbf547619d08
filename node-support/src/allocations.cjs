// @ts-check
// Runs V8's sampling heap profiler, and writes its profiles to the recording's socket, a line of JSON each: when any byte
// asks for one, when the thread exits, and now and then, in case it is killed. A listener for signals would change how
// the program ends. Each profile costs a full collection.
'use strict';

const fs = require('fs');
// A test may replace the global ones.
const { setTimeout, clearTimeout } = require('timers');

// The time to the next report is so many times as long as the last has taken, within bounds. V8 keeps each sample of a
// dead object until then.
const PAUSE_FACTOR = 50;
const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 60_000;
const LONGEST_WRITE_MS = 5000;

/** @typedef {import('inspector').HeapProfiler.SamplingHeapProfileNode} Node */
/** @typedef {[parent: number, name: string, file: string, line: number, column: number, bytes: number, sourceLine: number]} Row */

/**
 * @param {Node} node
 * @param {number} parent
 * @param {Row[]} rows
 */
function flatten(node, parent, rows) {
  const { functionName, url, lineNumber, columnNumber } = node.callFrame;
  // Node has the maps of code that a loader has transpiled, if that has turned them on.
  const map = url && !url.startsWith('node:') ? require('module').findSourceMap(url) : undefined;
  const { originalLine = -1 } = /** @type {{originalLine?: number}} */ (map?.findEntry(lineNumber, columnNumber) ?? {});
  const bytes = Math.round(node.selfSize);
  const own = rows.push([parent, functionName, url, lineNumber + 1, columnNumber + 1, bytes, originalLine + 1]) - 1;
  for (const child of node.children) flatten(child, own, rows);
}

/**
 * The event loop does not run during an exit. It gives up on a recording that has stopped reading.
 * @param {number} descriptor
 * @param {string} text
 */
function write(descriptor, text) {
  const deadline = Date.now() + LONGEST_WRITE_MS;
  for (let rest = Buffer.from(text); rest.length > 0;) {
    try {
      rest = rest.subarray(fs.writeSync(descriptor, rest));
    } catch (error) {
      if (/** @type {NodeJS.ErrnoException} */ (error).code !== 'EAGAIN' || Date.now() > deadline) return false;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
    }
  }
  return true;
}

/** @param {string} settings `INTERVAL,live,SOCKET` or `INTERVAL,all,SOCKET` */
exports.sample = function (settings) {
  const [interval, which, ...path] = settings.split(',');
  if (!process.features.inspector || !fs.existsSync(path.join(','))) return;
  const isLive = which === 'live';
  const session = new (require('inspector').Session)();
  const socket = require('net').connect(path.join(',')).unref();
  const descriptor = /** @type {{_handle?: {fd: number}}} */ (/** @type {unknown} */ (socket))._handle?.fd ?? -1;
  const options = {
    samplingInterval: Number(interval),
    includeObjectsCollectedByMajorGC: !isLive,
    includeObjectsCollectedByMinorGC: !isLive,
  };
  let isSampling = true;
  /** @type {NodeJS.Timeout | undefined} */
  let timer;

  /** @param {'asked' | 'due' | 'ending'} reason */
  function report(reason) {
    if (!isSampling) return;
    const start = performance.now();
    /** @type {Row[]} */
    const rows = [];
    session.post(isLive ? 'HeapProfiler.getSamplingProfile' : 'HeapProfiler.stopSampling', (error, result) => {
      if (!error) flatten(/** @type {{profile: {head: Node}}} */ (result).profile.head, -1, rows);
    });
    const millis = Math.round(performance.now() - start);
    // With no rows, the program has stopped the sampler for its own use.
    if (!write(descriptor, `${JSON.stringify({ reason, millis, rows })}\n`) || rows.length === 0) return stop();
    if (!isLive) session.post('HeapProfiler.startSampling', options);
    schedule(PAUSE_FACTOR * millis);
  }

  /** @param {number} millis */
  function schedule(millis) {
    clearTimeout(timer);
    timer = setTimeout(report, Math.min(Math.max(millis, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS), 'due').unref();
  }

  function onExit() {
    report('ending');
  }

  function stop() {
    if (!isSampling) return;
    isSampling = false;
    session.post('HeapProfiler.stopSampling');
    session.disconnect();
    socket.destroy();
    clearTimeout(timer);
    process.off('exit', onExit);
  }

  socket.on('data', () => report('asked')).on('error', stop).on('end', stop);
  process.on('exit', onExit);
  session.connect();
  session.post('HeapProfiler.startSampling', options);
  schedule(0);
};
