// stalls.js CASE SECONDS: an event loop that is blocked twice a second. Each block prints its length.
const { execFileSync } = require('node:child_process');
const { Worker, isMainThread } = require('node:worker_threads');

function busy(milliseconds) { for (const end = performance.now() + milliseconds; performance.now() < end; ); }
function steady() { busy(3); }
function rebuildIndex() { busy(200); }
function runReport() { execFileSync('sleep', ['0.2']); }
function hang() { console.log('hung'); busy(1e6); }

function timed(block) {
  return () => {
    const start = performance.now();
    block();
    console.log('stall_ms', performance.now() - start);
  };
}

const cases = {
  compute: () => { setInterval(steady, 5); setInterval(timed(rebuildIndex), 500); },
  child: () => setInterval(timed(runReport), 500),
  worker: () => new Worker(__filename),
  pool: () => new Worker('setTimeout(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0), 1)', { eval: true }),
  steady: () => setInterval(steady, 0),
  hang: () => setTimeout(hang, 1),
};
cases[isMainThread ? process.argv[2] : 'compute']();
if (isMainThread) {
  console.log('ready');
  setTimeout(process.exit, 1000 * process.argv[3]);
}
