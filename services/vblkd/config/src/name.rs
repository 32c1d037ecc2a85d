//! The names of nodes, volumes and snapshots.

use crate::error::quote;

const MAX_BYTES: usize = 64;

/// Checks the name of a node, a volume or a snapshot. `router` passes: only nodes cannot have it.
pub fn check_name(name: &str) -> Result<(), String> {
    let stray = name.chars().find(|&c| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
    match (stray, name.len()) {
        (Some(c), _) => Err(format!(
            "the name {} contains {c:?}; use only ASCII letters, digits, `_` and `-`",
            quote(name)
        )),
        (None, 0) => Err("a name cannot be empty".into()),
        (None, ..=MAX_BYTES) => Ok(()),
        (None, n) => {
            Err(format!("the name {} is {n} bytes long; the limit is {MAX_BYTES}", quote(name)))
        }
    }
}
