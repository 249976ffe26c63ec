//! Each target takes any bytes, and panics if the product does, or breaks a rule that the target states.

// A target fails the way that a test does.
#![allow(clippy::unwrap_used, clippy::panic)]

mod edge;
mod files;
mod framing;
mod text;

pub type Target = fn(&[u8]);

/// By the name of its folder in `seeds`.
pub const TARGETS: [(&str, Target); 10] = [
    ("archive", files::archive),
    ("client-hello", edge::client_hello),
    ("framing", framing::one_in_one_out),
    ("host-and-path", text::host_and_path),
    ("join-token", text::join_token),
    ("labels", zarpa_agent::fuzz_labels),
    ("manifest", files::manifest),
    ("mesh", zarpa_mesh::fuzz_frames),
    ("proxy-protocol", edge::proxy_protocol),
    ("snapshot", files::snapshot),
];

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::{fs, panic};

    /// The seeds include each input that has ever failed.
    #[test]
    fn every_seed_passes() {
        // A panic on one of the edge's threads would not reach this one.
        static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |about| {
            HAS_PANICKED.store(true, Relaxed);
            report(about);
        }));
        for (name, target) in super::TARGETS {
            let seeds = fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            for seed in seeds.map(|entry| entry.unwrap().path()) {
                let _ = panic::catch_unwind(|| target(&fs::read(&seed).unwrap()));
                assert!(!HAS_PANICKED.load(Relaxed), "{}", seed.display());
            }
        }
    }
}
