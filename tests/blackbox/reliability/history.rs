//! The writes and reads of a few routes, and whether they could have happened one at a time.
//!
//! Each route is a register, whose value is the port of its upstream. No request is ever sent there.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};
use serde_json::Value;

use crate::support::Ran;

pub(super) const REGISTERS: usize = 3;

#[derive(Clone, Debug)]
struct Register;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Access {
    Write(u16),
    Read(u16),
}

impl Model for Register {
    type State = u16;
    type Op = Access;
    type Metadata = ();

    fn init() -> u16 {
        0
    }

    fn step(held: &u16, access: &Access) -> (bool, u16) {
        match *access {
            Access::Write(value) => (true, value),
            Access::Read(value) => (value == *held, *held),
        }
    }
}

pub(super) struct History {
    began: Instant,
    last_value: Cell<u16>,
    registers: RefCell<[Vec<Operation<Register>>; REGISTERS]>,
}

impl History {
    pub(super) fn new() -> Self {
        Self { began: Instant::now(), last_value: Cell::new(0), registers: RefCell::default() }
    }

    fn now(&self) -> i64 {
        self.began.elapsed().as_nanos() as i64
    }

    fn record(&self, register: usize, op: Access, call_time: i64, return_time: i64) {
        self.registers.borrow_mut()[register].push(Operation {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        });
    }

    /// Whether it was acknowledged. One that has failed may still take effect, at any later time.
    pub(super) async fn write(&self, register: usize, zctl: impl AsyncFn(&str) -> Ran) -> bool {
        let (called, value) = (self.now(), self.last_value.get() + 1);
        self.last_value.set(value);
        let ran = zctl(&format!("routes add r{register}.test --to 127.0.0.1:{value} --tls off --timeout 3s")).await;
        self.record(register, Access::Write(value), called, if is_stored(&ran) { self.now() } else { i64::MAX });
        is_stored(&ran)
    }

    /// Whether it counts. A listing that says that it may be stale promises nothing.
    pub(super) async fn read(&self, zctl: impl AsyncFn(&str) -> Ran) -> bool {
        let (called, ran) = (self.now(), zctl("routes --json").await);
        if ran.code != Some(0) || ran.stderr.contains("stale") {
            return false;
        }
        let routes: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
        for register in 0..REGISTERS {
            let route = routes.iter().find(|it| it["host"] == format!("r{register}.test"));
            let port = |it: &Value| it["upstreams"][0]["address"].as_str().unwrap().rsplit(':').next()?.parse().ok();
            self.record(register, Access::Read(route.map_or(0, |it| port(it).unwrap())), called, self.now());
        }
        true
    }

    /// An error has the history of a register that can't be explained.
    pub(super) fn check(&self) -> Result<(), String> {
        for all in self.registers.borrow().iter() {
            // A write that has no end and was never seen can be put last, so the search need not try it everywhere.
            let matters = |it: &&Operation<Register>| match it.op {
                Access::Write(value) if it.return_time == i64::MAX => all.iter().any(|it| it.op == Access::Read(value)),
                _ => true,
            };
            let operations: Vec<_> = all.iter().filter(matters).cloned().collect();
            if check_operations_timeout(&operations, Duration::from_secs(120)) != CheckResult::Ok {
                return Err(operations
                    .iter()
                    .map(|it| format!("{} to {}: {:?}\n", it.call_time, it.return_time, it.op))
                    .collect());
            }
        }
        Ok(())
    }
}

pub(super) fn is_stored(ran: &Ran) -> bool {
    matches!(ran.code, Some(0 | 3))
}
