//! Phrases that messages share.

/// Such as `a, b and 3 more`, of a list with `count` items in all.
pub fn first_few(items: impl IntoIterator<Item: ToString>, count: usize, most: usize) -> String {
    let named = items.into_iter().take(most).map(|it| it.to_string()).collect::<Vec<_>>().join(", ");
    match count.saturating_sub(most) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

impl std::fmt::Display for crate::v1::Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {}", self.action, self.kind, self.name)
    }
}
