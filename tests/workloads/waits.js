// 60/30/10 off the CPU. Usage: node waits.js SECONDS.
'use strict';
const cell = new Int32Array(new SharedArrayBuffer(4));
function sleep60() { Atomics.wait(cell, 0, 0, 60); }
function sleep30() { Atomics.wait(cell, 0, 0, 30); }
function sleep10() { Atomics.wait(cell, 0, 0, 10); }

console.log('ready');
for (const end = Date.now() + process.argv[2] * 1000; Date.now() < end; ) { sleep60(); sleep30(); sleep10(); }
