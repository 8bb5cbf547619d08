// Works in a child of `cluster`, and hands its own flags to a worker, as test runners do.
'use strict';
const cluster = require('cluster');
const { Worker } = require('worker_threads');

function inChild() { for (const end = Date.now() + 700; Date.now() < end; ) JSON.stringify(process.versions).match(/(\d+\.)+x/); }

if (cluster.isPrimary) {
  new Worker('console.log("worker")', { eval: true, execArgv: process.execArgv }).on('exit', () => cluster.fork());
} else {
  inChild();
  console.log(`child ${JSON.stringify(process.execArgv)}`);
  process.disconnect();
}
