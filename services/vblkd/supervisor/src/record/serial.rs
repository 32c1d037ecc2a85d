//! The serial of a disk whose config gives none.

use uuid::Uuid;

/// The size of virtio-blk's device ID (virtio 1.2, 5.2.6).
const MAX_BYTES: usize = 20;

fn start_of(name: &str) -> &str {
    &name[..name.len().min(MAX_BYTES)]
}

/// The start of the disk's name, or if another disk would have that too, a shorter start and a
/// hash of the whole. `others` has the stack's other disks, each with its serial if that is fixed.
pub fn choose<'a>(
    name: &str,
    mut others: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> String {
    let plain = start_of(name);
    let collides = others.any(|(other, serial)| match serial {
        Some(serial) => serial == plain,
        None => start_of(other) == plain && name != plain,
    });
    if !collides {
        return plain.into();
    }
    let hash = Uuid::new_v5(&Uuid::nil(), name.as_bytes()).simple().to_string();
    format!("{plain:.9}-{hash:.10}")
}
