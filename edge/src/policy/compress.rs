//! Compression, at levels that are cheap enough for an edge thread.

use std::io::{self, Write};

use bytes::Bytes;
use http::StatusCode;

use crate::message::{Kind, RequestHead, ResponseHead};

/// Less gains less than its headers cost.
const MIN_LENGTH: u64 = 256;
/// As a power of two: 256 KiB, which bounds what each response holds.
const WINDOW: u32 = 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coding {
    Zstd,
    Brotli,
    Gzip,
}

pub(super) enum Encoder {
    Zstd(zstd::Encoder<'static, Vec<u8>>),
    Brotli(Box<brotli::CompressorWriter<Vec<u8>>>),
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
}

impl Coding {
    pub(crate) const ALL: [Self; 3] = [Self::Zstd, Self::Brotli, Self::Gzip];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Brotli => "br",
            Self::Gzip => "gzip",
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|coding| coding.name() == name)
    }

    /// Of `offered`, the one that the client likes best; among equals, the first.
    pub(crate) fn choose(offered: &[Self], head: &RequestHead) -> Option<Self> {
        let fields = || head.fields.all_named("accept-encoding").filter_map(|field| str::from_utf8(field).ok());
        let weight = |name: &str| {
            let mut items =
                fields().flat_map(|field| field.split(',')).map(|it| it.split_once(';').unwrap_or((it, "q=1")));
            let (_, parameter) = items.find(|(given, _)| given.trim().eq_ignore_ascii_case(name))?;
            Some(
                parameter
                    .split_once('=')
                    .and_then(|(_, q)| q.trim().parse::<f32>().ok())
                    .map_or(0, |q| (q * 1000.0) as u32),
            )
        };
        let weighed = offered.iter().rev().filter_map(|it| Some((weight(it.name()).or_else(|| weight("*"))?, *it)));
        let least = weight("identity").unwrap_or(0).max(1);
        weighed.filter(|(weight, _)| *weight >= least).max_by_key(|(weight, _)| *weight).map(|(_, coding)| coding)
    }

    /// Makes `head` that of the compressed response.
    pub(super) fn mark(self, head: &mut ResponseHead) {
        head.framing.length = None;
        head.fields.push("Content-Encoding", self.name());
        head.fields.remove_alike("accept-ranges");
        if let Some(weak) =
            head.fields.named("etag").filter(|tag| tag.starts_with(b"\"")).map(|tag| [b"W/", tag].concat())
        {
            head.fields.set("ETag", weak);
        }
    }
}

pub(super) fn is_worth_it(head: &ResponseHead) -> bool {
    let kind = head.fields.get(Kind::ContentType).unwrap_or_default().split(|byte| *byte == b';').next();
    let kind = kind.unwrap_or_default().trim_ascii().to_ascii_lowercase();
    let is_text = kind.starts_with(b"text/")
        || ["json", "xml", "javascript", "yaml", "/wasm", "/ttf", "/otf", "icon"]
            .iter()
            .any(|end| kind.ends_with(end.as_bytes()));
    let forbids = |field: &[u8]| {
        field.split(|byte| *byte == b',').any(|it| it.trim_ascii().eq_ignore_ascii_case(b"no-transform"))
    };
    is_text
        && !kind.starts_with(b"application/grpc")
        && ResponseHead::may_have_body(head.status, false)
        && head.status != StatusCode::PARTIAL_CONTENT
        && head.framing.length.is_none_or(|length| length >= MIN_LENGTH)
        && head.fields.named("content-encoding").is_none()
        && !head.fields.all_named("cache-control").any(forbids)
}

impl Encoder {
    pub(super) fn new(coding: Coding) -> io::Result<Self> {
        Ok(match coding {
            Coding::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
                encoder.window_log(WINDOW).map(|()| Self::Zstd(encoder))?
            }
            Coding::Brotli => Self::Brotli(brotli::CompressorWriter::new(Vec::new(), 4096, 3, WINDOW).into()),
            Coding::Gzip => Self::Gzip(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(3))),
        })
    }

    pub(super) fn input(&mut self) -> &mut dyn Write {
        match self {
            Self::Zstd(encoder) => encoder,
            Self::Brotli(encoder) => encoder,
            Self::Gzip(encoder) => encoder,
        }
    }

    /// What it has put out so far.
    pub(super) fn take(&mut self) -> Bytes {
        std::mem::take(match self {
            Self::Zstd(encoder) => encoder.get_mut(),
            Self::Brotli(encoder) => encoder.get_mut(),
            Self::Gzip(encoder) => encoder.get_mut(),
        })
        .into()
    }

    pub(super) fn finish(self) -> io::Result<Bytes> {
        Ok(match self {
            Self::Zstd(encoder) => encoder.finish()?,
            Self::Brotli(encoder) => encoder.into_inner(),
            Self::Gzip(encoder) => encoder.finish()?,
        }
        .into())
    }
}
