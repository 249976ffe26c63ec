//! Manifests in parts, since a gRPC message stops at 4 MiB and a manifest does not.

use prost::Message;

use crate::v1::Manifest;

const PART_SIZE: usize = 256 << 10;

/// At least one part. The first keeps the project, the environment and the name.
pub fn split(mut manifest: Manifest) -> Vec<Manifest> {
    let apps = batches(std::mem::take(&mut manifest.apps), PART_SIZE);
    let routes = batches(std::mem::take(&mut manifest.routes), PART_SIZE);
    let apps = apps.into_iter().map(|apps| Manifest { apps, ..Manifest::default() });
    let routes = routes.into_iter().map(|routes| Manifest { routes, ..Manifest::default() });
    [manifest].into_iter().chain(apps).chain(routes).collect()
}

/// Adds a later part to the first.
pub fn join(manifest: &mut Manifest, part: Manifest) {
    manifest.apps.extend(part.apps);
    manifest.routes.extend(part.routes);
}

/// `items` in order, in runs that end once they reach `size` encoded bytes.
pub fn batches<T: Message>(items: impl IntoIterator<Item = T>, size: usize) -> Vec<Vec<T>> {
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
