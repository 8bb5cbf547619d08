# Each target gets what it lacks. Tools go where other users can read them, as some tests run as `nobody`.
export STACKWEAVE_TOOLS ?= /var/tmp/stackweave-tools-$(shell id -u)
TOOLS := $(STACKWEAVE_TOOLS)
INSTALL := tests/tools/install
RUNTIMES := jdk8 jdk11 jdk17 jdk21 jdk25 jdk26 jdk27 node18 node20 node22 node24 node26 deno bun python python3.11 python3.12 python3.14
WEB := PATH=$(TOOLS)/node22/bin:$(TOOLS)/web/node_modules/.bin:$$PATH NODE_PATH=$(TOOLS)/web/node_modules

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
PROFILE ?= release
BUILT = $(TARGET)/$(PROFILE:dev=debug)
DIST ?= $(TARGET)/dist
BUILD = cargo build --locked --workspace --profile $(PROFILE) $(if $(filter dev,$(PROFILE)),--all-targets)
AGENT := $(TARGET)/agent/libstackweave_agent.so
ARCHES := x86_64 aarch64
HOST := $(shell uname -m)
OTHER := $(filter-out $(HOST),$(ARCHES))
FUZZ_SECONDS ?= 180
BPF := sidecar/src/source/exact
# The paths in its debug information are relative, so that the object is the same wherever it is built.
BPF_CC := cd $(BPF) && $(TOOLS)/clang/bin/clang-19 -target bpf -mcpu=v2 -O2 -g -fdebug-compilation-dir=. -nostdinc \
	-fno-ident -Wall -Wextra -Werror -c capture.bpf.c

.PHONY: demo test lint cross api dist dist-host lab bench soak fuzz tapes bpf tools workloads agent

demo: JDK = $(or $(shell dirname $$(dirname $$(readlink -f $$(command -v javac || echo /none/bin/javac))) | xargs -I{} sh -c 'test -f {}/include/jni.h && echo {}'),$(TOOLS)/jdk21/lib/jvm)
demo:
	test -f $(JDK)/include/jni.h || $(INSTALL) jdk21
	cargo build --locked --release --package stackweave
	mkdir -p $(TARGET)/demo
	$(JDK)/bin/javac -d $(TARGET)/demo examples/Shop.java
	$(CC) -O2 -g -shared -fPIC -I$(JDK)/include -I$(JDK)/include/linux examples/receipt.c -o $(TARGET)/demo/libreceipt.so
	$(TARGET)/release/stackweave record -F 999 --title Shop --include Shop.main -o $(TARGET)/demo/shop.html -o $(TARGET)/demo/shop.svg \
		-- $(JDK)/bin/java -Djava.library.path=$(TARGET)/demo -cp $(TARGET)/demo Shop 5
	@echo "The flame graph is in $(TARGET)/demo/shop.html"

# The tests run the packaged binary, built with checks on. Cargo's arguments go in ARGS.
test: export STACKWEAVE_AGENT = $(AGENT)
test: export STACKWEAVE_DIST = $(TARGET)/dist-dev
test: workloads
	$(MAKE) dist-host PROFILE=dev DIST=$(STACKWEAVE_DIST)
	JAVA_HOME=$(TOOLS)/jdk21/lib/jvm cargo test --locked --workspace --no-fail-fast --lib --tests -- --test-threads=6 $(ARGS)
	cargo test --locked --workspace --doc

lint api: export STACKWEAVE_AGENT = /dev/null
lint: api
	$(INSTALL) node22 web clang
	@for arch in $(ARCHES); do \
		($(BPF_CC) -DFOR_$$arch -o $(TARGET)/capture.bpf.o) && cmp $(BPF)/capture-$$arch.bpf.o $(TARGET)/capture.bpf.o || \
		{ echo 'error: a BPF object is not that of its source; run `make bpf`' >&2; exit 1; }; \
	done
	cargo fmt --all --check
	rustfmt --edition 2024 --check tests/fuzz/*.rs
	cargo clippy --locked --workspace --all-targets --test lab -- --deny warnings
	$(WEB) eslint --config tests/tools/eslint.config.cjs .
	$(WEB) tsc --noEmit --strict --allowJs --checkJs --target es2023 --module es2022 --typeRoots /nonexistent sidecar/src/format/viewer/*.js
	$(WEB) tsc --noEmit --strict --allowJs --checkJs --target es2023 --module node16 --skipLibCheck \
		--typeRoots $(TOOLS)/web/node_modules/@types --types node node-support/src/*.cjs examples/server.js

# Clippy stands in for the compiler of our own crates, so that the others are gone through only once.
cross: export RUSTC_WORKSPACE_WRAPPER = clippy-driver
cross: export STACKWEAVE_AGENT = $(TARGET)/$(OTHER)-unknown-linux-gnu/debug/libstackweave_agent.so
cross: BUILD = packaging/cross $(OTHER) build --quiet --config 'build.rustflags=["--deny=warnings", "-Copt-level=0"]'
cross:
	$(BUILD) --package stackweave-agent
	$(BUILD) --package stackweave

# With ARGS=--list it prints every public item.
api:
	@$(INSTALL) node22
	@RUSTDOC=$(CURDIR)/tests/api/rustdoc cargo doc --locked --quiet --workspace --exclude stackweave-tests --lib --no-deps
	@$(WEB) node tests/api/check.js $(TARGET)/doc $(filter --list,$(ARGS))

agent:
	$(INSTALL) linker-$(HOST)
	cargo rustc --locked --quiet --package stackweave-agent --profile agent --crate-type cdylib -- -C linker=$(CURDIR)/packaging/cc

dist: dist-host dist-$(OTHER) $(ARCHES:%=dist-%-musl)

# Only the last link is done again with the portable linker, so that no crate is compiled twice.
dist-host: export STACKWEAVE_AGENT = $(AGENT)
dist-host: agent
	$(INSTALL) jdk8 jmh
	$(BUILD)
	touch sidecar/src/main.rs
	PATH=$(CURDIR)/packaging:$$PATH $(BUILD)
	packaging/dist $(BUILT)/stackweave $(AGENT) $(DIST) $(HOST) $(BUILT)/stackweave

# For a platform of packaging/cross. One agent serves glibc and musl.
dist-%: ARCH = $(*:%-musl=%)
dist-%: export STACKWEAVE_AGENT = $(TARGET)/$(ARCH)-unknown-linux-gnu/agent/libstackweave_agent.so
dist-%: dist-host
	packaging/cross $(ARCH) build --package stackweave-agent --profile agent
	packaging/cross $* build --package stackweave --profile $(PROFILE)
	packaging/dist $(TARGET)/$(ARCH)-unknown-linux-$(if $(filter %-musl,$*),musl,gnu)/$(PROFILE:dev=debug)/stackweave \
		$(STACKWEAVE_AGENT) $(DIST) $* $(BUILT)/stackweave

bench soak: export STACKWEAVE_DIST = $(DIST)
bench soak: workloads dist-host
	$(INSTALL) wrk
	$(BUILT)/$@ $(ARGS)

# Guests to run can be named in ARGS.
lab: export STACKWEAVE_AGENT = $(AGENT)
lab: LAB_TESTS = --workspace --release --test lab --no-run 2>&1 | tee /dev/stderr | sed -n 's/.*Executable.*(\(.*\))/\1/p'
lab: workloads dist
	$(INSTALL) lab
	rm -rf $(TARGET)/lab/files $(ARCHES:%=$(TOOLS)/lab/workloads-%)
	mkdir -p $(TARGET)/lab/files $(TOOLS)/lab
	cp -a $(DIST)/stackweave-* $(TARGET)/lab/files
	for arch in $(ARCHES); do cp -r $(TOOLS)/workloads $(TOOLS)/lab/workloads-$$arch; done
	cp $$(PATH=$(CURDIR)/packaging:$$PATH cargo test --locked $(LAB_TESTS)) $(TARGET)/lab/files/lab-$(HOST)
	cp $$(packaging/cross $(OTHER) test $(LAB_TESTS)) $(TARGET)/lab/files/lab-$(OTHER)
	packaging/cross $(OTHER) build --workspace --release --bin tapes
	cp $(TARGET)/$(OTHER)-unknown-linux-gnu/release/tapes $(TARGET)/lab/files
	tests/workloads/build-native $(TOOLS)/lab/workloads-aarch64 aarch64
	tests/lab/all $(TARGET)/lab $(ARGS)

fuzz: export STACKWEAVE_AGENT = /dev/null
fuzz:
	tests/fuzz/run $(FUZZ_SECONDS)

# The objects are committed, so that building needs no clang.
bpf:
	$(INSTALL) clang
	for arch in $(ARCHES); do ($(BPF_CC) -DFOR_$$arch -o capture-$$arch.bpf.o) || exit; done

tapes: export STACKWEAVE_AGENT = /dev/null
tapes: workloads
	cargo run --locked --bin tapes -- $(ARGS)

tools:
	$(INSTALL) system $(RUNTIMES) go linker-$(HOST) clang web jars tomcat kotlin zstd jmh jmc allocators

workloads: tools
	tests/workloads/build $(TOOLS)/workloads
