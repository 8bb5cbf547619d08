// The main thread waits for a worker, which wakes it from `handOver`. Usage: node wakes.js.
const { Worker, isMainThread, workerData } = require('node:worker_threads');

const cells = workerData ?? new Int32Array(new SharedArrayBuffer(8));
function handOver() { Atomics.notify(cells, 0); }
function consume() { Atomics.wait(cells, 0, 0); }

if (isMainThread) {
  new Worker(__filename, { workerData: cells }).on('online', () => {
    console.log('ready');
    setInterval(consume, 0);
  });
} else {
  setInterval(handOver, 20);
}
