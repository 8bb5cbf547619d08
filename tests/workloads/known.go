// known CASE SECONDS: Go with known stacks. `split` is 60, 30 and 10%, the last in C.
package main

/*
#include <unistd.h>

extern long inCallback(long depth);

__attribute__((noinline)) static long c_spin(long turns) {
	long x = 0;
	for (long i = 0; i < turns; i++) x = (x * 31 + i) % 1000003;
	return x;
}

__attribute__((noinline)) static long c_relay(long depth) { return inCallback(depth) + 1; }
*/
import "C"

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"time"
)

var sink int
var garbage []*int

func step(x, i int) int { return (x*31 + i) % 1000003 }

//go:noinline
func spin(turns int) (x int) {
	for i := 0; i < turns; i++ {
		x = step(x, i)
	}
	return
}

//go:noinline
func sixty() { sink += spin(600_000) }

//go:noinline
func thirty() { sink += spin(300_000) }

//go:noinline
func ten() { sink += int(C.c_spin(100_000)) }

//export inCallback
func inCallback(depth C.long) C.long {
	if depth > 0 {
		return C.c_relay(depth - 1)
	}
	sink += spin(100_000)
	return C.c_spin(100_000)
}

//go:noinline
func descend(depth int, work func()) {
	var room [64]int
	if room[depth%64] = depth; depth > 0 {
		descend(depth-1, work)
	} else {
		work()
	}
	sink += room[sink&63]
}

// Each goroutine starts with a small stack, and grows it several times.
func grow() {
	done := make(chan bool)
	go func() { descend(100, func() {}); done <- true }()
	<-done
}

//go:noinline
func tellTime() {
	for i := 0; i < 10_000; i++ {
		sink += time.Now().Nanosecond()
	}
}

//go:noinline
func allocate() {
	for i := 0; i < 10; i++ {
		garbage = make([]*int, 10_000)
	}
}

//go:noinline
func sleepInC() { C.sleep(600) }

func init() { runtime.LockOSThread() }

func main() {
	callBack := func() { C.c_relay(1) }
	cases := map[string][]func(){
		"split":    {sixty, thirty, ten},
		"switches": {callBack, tellTime, allocate, grow, grow, grow, grow, grow, grow},
		"deep":     {func() { descend(300, sixty) }},
		"blocked":  {func() { go sleepInC(); sleepInC() }},
	}
	seconds, _ := strconv.ParseFloat(os.Args[2], 64)
	fmt.Println("ready")
	for start := time.Now(); time.Since(start).Seconds() < seconds; {
		for _, work := range cases[os.Args[1]] {
			work()
		}
	}
}
