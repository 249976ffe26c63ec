//! Manifests and deltas in parts, since a gRPC message stops at 4 MiB and they do not.

use prost::Message;

use crate::v1::{Delta, Manifest};

const PART_SIZE: usize = 256 << 10;

/// At least one part. The first keeps the project, the environment and the name.
pub fn split(mut manifest: Manifest) -> Vec<Manifest> {
    let apps = batches(std::mem::take(&mut manifest.apps), PART_SIZE);
    let routes = batches(std::mem::take(&mut manifest.routes), PART_SIZE);
    let ports = batches(std::mem::take(&mut manifest.ports), PART_SIZE);
    let ports = ports.into_iter().map(|ports| Manifest { ports, ..Manifest::default() });
    let apps = apps.into_iter().map(|apps| Manifest { apps, ..Manifest::default() });
    let routes = routes.into_iter().map(|routes| Manifest { routes, ..Manifest::default() });
    [manifest].into_iter().chain(apps).chain(routes).chain(ports).collect()
}

/// Adds a later part to the first.
pub fn join(manifest: &mut Manifest, part: Manifest) {
    manifest.apps.extend(part.apps);
    manifest.routes.extend(part.routes);
    manifest.ports.extend(part.ports);
}

/// At least one part, each with the delta's revision.
pub fn split_delta(delta: Delta) -> Vec<Delta> {
    let empty = Delta { revision: delta.revision, ..Delta::default() };
    if delta.encoded_len() <= PART_SIZE {
        return vec![delta];
    }
    let removed = batches(delta.removed, PART_SIZE).into_iter().map(|removed| Delta { removed, ..empty.clone() });
    removed.chain(batches(delta.put, PART_SIZE).into_iter().map(|put| Delta { put, ..empty.clone() })).collect()
}

pub fn join_delta(delta: &mut Delta, part: Delta) {
    delta.revision = part.revision;
    delta.put.extend(part.put);
    delta.removed.extend(part.removed);
}

/// `items` in order, in runs that end once they reach `size` encoded bytes.
fn batches<T: Message>(items: impl IntoIterator<Item = T>, size: usize) -> Vec<Vec<T>> {
    let (mut batches, mut batch, mut filled) = (Vec::new(), Vec::new(), 0);
    for item in items {
        filled += item.encoded_len();
        batch.push(item);
        if filled >= size {
            batches.push(std::mem::take(&mut batch));
            filled = 0;
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}
