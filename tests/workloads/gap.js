// As Gap.java, with two functions in turn. Usage: node gap.js FRAMES.
'use strict';
const { writeSync } = require('fs');

const interruptions = new Float64Array(1 << 14);

function listen() {
  let count = 0, before = performance.now();
  for (const end = before + 100; before < end && count < interruptions.length;) {
    const now = performance.now();
    if (now - before > 0.001) interruptions[count++] = now - before;
    before = now;
  }
  return count;
}

function even(frames) { return frames === 0 ? listen() : odd(frames - 1); }
function odd(frames) { return frames === 0 ? listen() : even(frames - 1); }

writeSync(1, 'ready\n');
for (;;) {
  const sorted = interruptions.subarray(0, even(Number(process.argv[2]))).sort();
  writeSync(1, `held ${process.hrtime.bigint()} ${Math.round(1e6 * (sorted[sorted.length >> 1] ?? 0))}\n`);
}
