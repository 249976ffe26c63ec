.PHONY: demo test lint bench bench-routing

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

# For example: make bench ARGS="--work http1 --proxies zarpa,nginx --rounds 9"
bench:
	@scripts/provide build bench
	cargo bench --locked --bench proxies -- $(ARGS)

bench-routing:
	@scripts/provide build
	cargo bench --locked --bench routing
