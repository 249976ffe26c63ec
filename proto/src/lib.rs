//! The vocabulary that Zarpa's crates share: the API, validated names, and the manifest.

pub mod archive;
pub mod certificate;
pub mod check;
pub mod dotenv;
pub mod fence;
pub mod gate;
pub mod host;
pub mod image;
mod job;
pub mod key;
pub mod leaf;
pub mod level;
pub mod list;
pub mod manifest;
mod mesh;
pub mod name;
mod objects;
pub mod parts;
pub mod path;
pub mod policy;
pub mod port;
pub mod protocol;
pub mod schedule;
pub mod source;
pub mod stats;
pub mod token;
pub mod trust;
pub mod units;
pub mod upstream;
pub mod visit;
pub mod words;
mod workload;

/// The messages and services generated from `zarpa/v1/*.proto`.
#[allow(clippy::all, clippy::pedantic, unused_qualifications)]
pub mod v1 {
    tonic::include_proto!("zarpa.v1");

    /// All of the above as a `FileDescriptorSet`, with the comments.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
