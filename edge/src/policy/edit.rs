//! Sets, adds and removes headers.

use zarpa_proto::v1::HeaderEdit;

use crate::message::Fields;

pub(super) fn apply(edits: &[HeaderEdit], fields: &mut Fields) {
    for HeaderEdit { name, values, add } in edits {
        if !add {
            fields.remove_alike(name);
        }
        values.iter().for_each(|value| fields.push(name, value));
    }
}
