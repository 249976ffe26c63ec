.PHONY: demo test lint bench bench-proxies bench-cluster bench-routing

# Nothing may be built while something else is measured.
.NOTPARALLEL:

# Servers live in sbin, which is not on every user's path.
export PATH := $(PATH):/usr/sbin:/sbin

demo:
	@scripts/provide build
	cargo run --locked -- demo

test:
	@scripts/provide build test
	cargo test --locked --workspace

lint:
	@scripts/provide build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	target/venv/bin/ruff check tests
	target/venv/bin/ruff format --check tests
	shellcheck .ci/run scripts/*

bench: bench-proxies bench-cluster

# For example: make bench-proxies ARGS="--work http1 --proxies zarpa,nginx --rounds 9"
bench-proxies:
	@scripts/provide build bench
	cargo bench --locked --bench proxies -- $(ARGS)

bench-cluster:
	@scripts/provide build bench
	cargo bench --locked --bench cluster

bench-routing:
	@scripts/provide build
	cargo bench --locked --bench routing
