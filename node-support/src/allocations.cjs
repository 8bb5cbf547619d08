// @ts-check
// Runs V8's sampling heap profiler, and writes its profiles to the recording's socket, a line of JSON each: when any byte
// asks for one, and when the thread ends. Each profile costs a full collection.
'use strict';

const fs = require('fs');
const { isMainThread } = require('worker_threads');

// V8 keeps each sample of a dead object until it is asked for them.
const LONGEST_SAMPLING_MS = 60_000;
const LONGEST_WRITE_MS = 5000;

/** @typedef {import('inspector').HeapProfiler.SamplingHeapProfileNode} Node */
/** @typedef {[parent: number, name: string, file: string, line: number, column: number, bytes: number]} Row */

/**
 * @param {Node} node
 * @param {number} parent
 * @param {Row[]} rows
 */
function flatten(node, parent, rows) {
  const { functionName, url, lineNumber, columnNumber } = node.callFrame;
  const own = rows.push([parent, functionName, url, lineNumber + 1, columnNumber + 1, Math.round(node.selfSize)]) - 1;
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

  /** @param {'asked' | 'due' | 'ending'} reason */
  function report(reason) {
    if (!isSampling) return;
    /** @type {Row[]} */
    const rows = [];
    session.post(isLive ? 'HeapProfiler.getSamplingProfile' : 'HeapProfiler.stopSampling', (error, result) => {
      if (!error) flatten(/** @type {{profile: {head: Node}}} */ (result).profile.head, -1, rows);
    });
    if (!write(descriptor, `${JSON.stringify({ reason, rows })}\n`)) stop();
    else if (!isLive) session.post('HeapProfiler.startSampling', options);
  }

  function onExit() {
    report('ending');
  }

  // It runs first and only once, so the program's own listeners do not see it. With none, the signal has its usual effect.
  /** @param {NodeJS.Signals} signal */
  function onSignal(signal) {
    const isFatal = process.listenerCount(signal) === 0;
    report('ending');
    if (isFatal) process.kill(process.pid, signal);
  }

  function stop() {
    if (!isSampling) return;
    isSampling = false;
    session.post('HeapProfiler.stopSampling');
    session.disconnect();
    socket.destroy();
    clearInterval(timer);
    process.off('exit', onExit).off('SIGINT', onSignal).off('SIGTERM', onSignal);
  }

  const timer = isLive ? undefined : setInterval(report, LONGEST_SAMPLING_MS, 'due').unref();
  socket.on('data', () => report('asked')).on('error', stop).on('end', stop);
  process.on('exit', onExit);
  if (isMainThread) process.prependOnceListener('SIGINT', onSignal).prependOnceListener('SIGTERM', onSignal);
  session.connect();
  session.post('HeapProfiler.startSampling', options);
};
