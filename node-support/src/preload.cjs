// @ts-check
// Hides the profiler's flags from the program, and hands them on to each Node that it starts. Programs pass
// process.execArgv to workers, which refuse V8's flags.
'use strict';

const FLAG_COUNT = 5;
const last = process.execArgv.indexOf(`--require=${__filename}`);

if (last >= FLAG_COUNT - 1) {
  const flags = process.execArgv.splice(last - FLAG_COUNT + 1, FLAG_COUNT);
  /** @type {{spawn?: (options: {file: string, args?: string[], envPairs?: string[]}) => unknown, pid?: number}} */
  const prototype = require('child_process').ChildProcess.prototype;
  const spawn = prototype.spawn;
  prototype.spawn = function (options) {
    // A Node with restricted permissions would refuse to read this file.
    const words = [options.args, options.envPairs?.filter((pair) => pair.startsWith('NODE_OPTIONS='))].flat();
    const isRestricted = words.some((word) => word?.includes('-permission'));
    if (options.file === process.execPath && !isRestricted) options.args?.splice(1, 0, ...flags);
    return spawn?.call(this, options);
  };
}

const allocations = process.env.STACKWEAVE_NODE_ALLOCATIONS;
if (allocations) require('./allocations.cjs').sample(allocations);

// Node frees all that the program has kept as it ends. The hooks on the allocator take this path as the sign to look first.
if (process.env.STACKWEAVE_NATIVEMEM && require('worker_threads').isMainThread) {
  process.on('exit', () => {
    try {
      process.dlopen({}, '/stackweave/ending');
    } catch {
      // There is no such file.
    }
  });
}
