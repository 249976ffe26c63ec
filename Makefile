.PHONY: demo test lint chaos soak fuzz dist test-install optimised bench bench-proxies bench-optimised bench-baseline bench-cluster bench-fleet bench-certificates bench-waking bench-mesh bench-routing

# Nothing may be built while something else is measured.
.NOTPARALLEL:

# Servers live in sbin, which is not on every user's path.
export PATH := $(PATH):/usr/sbin:/sbin:$(CURDIR)/target/conda/seaweedfs/bin:$(CURDIR)/target/conda/biome/bin:$(CURDIR)/target/conda/cargo-deny/bin

demo:
	@scripts/provide build
	cargo run --locked -- demo

# Most tests wait for something, so more of them run at once than there are cores.
test: export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 2)))
test:
	@scripts/provide build test
	cargo test --locked --workspace

lint:
	@scripts/provide build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	cargo-deny --locked check licenses sources
	target/venv/bin/ruff check tests
	target/venv/bin/ruff format --check tests
	biome ci --error-on-warnings
	shellcheck .ci/run scripts/* packaging/deb/p* tests/apps/postgres examples/guestbook/app/www/cgi-bin/index.cgi

BLACKBOX = cargo test --locked --workspace --test blackbox -- --ignored --nocapture

# For example: make chaos SEEDS="7 8" FAULTS=30
SEEDS ?= $(shell seq 20)
FAULTS ?= 14
chaos:
	@scripts/provide build test
	SEEDS="$(SEEDS)" FAULTS=$(FAULTS) $(BLACKBOX) chaos::

MINUTES ?= 30
soak:
	@scripts/provide build test
	MINUTES=$(MINUTES) $(BLACKBOX) soak::

# For example: make fuzz TARGETS="framing archive" SECONDS=60
SECONDS ?= 600
fuzz:
	@scripts/provide build
	scripts/fuzz $(SECONDS) $(TARGETS)

dist: optimised
	scripts/dist target/optimised/zctl target/dist

# It builds what is committed, from nothing, and so is left out of `make test`.
test-install:
	@scripts/provide build test
	$(BLACKBOX) packages::

optimised:
	@scripts/provide build bench
	scripts/optimise

bench: bench-optimised bench-baseline bench-cluster bench-fleet bench-certificates bench-waking bench-mesh

# For example: make bench-proxies ARGS="--work http1 --proxies zarpa,nginx --rounds 9"
bench-proxies:
	@scripts/provide build bench
	cargo bench --locked --bench proxies -- $(ARGS)

bench-optimised: optimised
	ZARPA_PROGRAM=$(CURDIR)/target/optimised/zctl cargo bench --locked --bench proxies -- $(ARGS)

# This tree beside the commit BASE, which by default is the last that had no policies.
BASE ?= $(shell git log --format=%H --diff-filter=A -1 -- edge/src/policy/mod.rs)~
bench-baseline:
	@scripts/provide build bench
	rm -rf target/baseline && mkdir -p target/baseline && git archive $(BASE) | tar -x -m -C target/baseline
	cargo build --locked --release --manifest-path target/baseline/Cargo.toml --target-dir target/baseline-build
	ZARPA_BASELINE=$(CURDIR)/target/baseline-build/release/zctl cargo bench --locked --bench proxies -- \
		--proxies zarpa,baseline --work http1,http2 --rounds 61 --seconds 1

bench-cluster:
	@scripts/provide build bench
	cargo bench --locked --bench cluster

bench-fleet:
	@scripts/provide build
	cargo bench --locked --bench fleet

bench-certificates:
	@scripts/provide build bench
	cargo bench --locked --bench certificates

bench-waking:
	@scripts/provide build bench
	cargo bench --locked --bench waking

bench-mesh:
	@scripts/provide build bench-mesh
	PATH="$$PATH:$(CURDIR)/target/peers/bin" cargo bench --locked --bench mesh -- $(ARGS)

bench-routing:
	@scripts/provide build
	cargo bench --locked --bench routing
