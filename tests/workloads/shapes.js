// Few and fixed stacks, with each kind of frame in them, for the tapes. Run it as the text of `node -e`, with
// --allow-natives-syntax, --no-turbo-inlining and a threshold for baseline batches that is never reached.
'use strict';
const native = (name) => new Function('f', `%${name}(f)`);
const neverOptimise = native('NeverOptimizeFunction');
const numbers = Array.from({ length: 2000 }, (_, index) => index);

function interpretedLeaf(x) { return (x * 3) & 1023; }
function interpreted(x) { for (let i = 0; i < 1000; i++) x = interpretedLeaf(x + i); return x; }
function baseline(x) { for (let i = 0; i < 2000; i++) x = (x + i) & 1023; return x; }
function tiny(x) { return (x + 1) & 1023; }
function optimised(x) { for (let i = 0; i < 10000; i++) x = tiny((x * 3) & 1023); return x; }
function searcher(x) { for (let i = 0; i < 10; i++) x = numbers.lastIndexOf(x & 15); return x; }

// Its caller's frame awaits deoptimisation from its second line on.
function hold(holds) {
  if (!holds) return 0;
  native('DeoptimizeFunction')(victim);
  for (let round = 0, x = 0; ; round++) {
    if (round === 5000) console.log('ready');
    for (let i = 0; i < 500; i++) x = (x + i) & 1023;
    x = searcher(optimised(baseline(interpreted(x))));
  }
}
function victim(holds) { return hold(holds) + 1; }

function start() {
  [start, hold, interpreted, interpretedLeaf, baseline, searcher].forEach(neverOptimise);
  native('CompileBaseline')(baseline);
  native('PrepareFunctionForOptimization')(victim);
  victim(false);
  native('OptimizeFunctionOnNextCall')(victim);
  victim(false);
  victim(true);
}

// From a promise that native code settles, none of Node's own scripts is on the stack.
require('fs').promises.stat('/').then(start);
