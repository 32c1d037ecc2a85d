//! Becoming an image's only writer.
//!
//! Ceph takes a client for alive until 30 s after it was last heard. So that a successor need not
//! wait that long, whoever takes the exclusive lock leaves a [`Note`] in the image's metadata. A
//! later client of the same node breaks that lock at once. Breaking it blocklists the holder: no
//! OSD takes a write from it after one of ours.

use std::ffi::{CStr, CString};
use std::io::{self, ErrorKind};

use anyhow::{Context as _, bail, ensure};
use uuid::Uuid;

use super::ffi::Image;

const FEATURE_EXCLUSIVE_LOCK: u64 = 1 << 2;
const NOTE: &CStr = c"vblk.writer";

/// The error for a node whose note is gone.
#[derive(Debug)]
pub struct Lost;

impl Lost {
    pub const WHY: &str = "it is another image, or another stack has taken it over";
}

impl std::fmt::Display for Lost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(Self::WHY)
    }
}

/// Stored as three words.
struct Note {
    node: Uuid,
    /// Made at a node's first connection, and kept by its later ones. It serves as the disk's
    /// identity: once another has written the image, what is above us no longer knows it.
    tenure: Uuid,
    /// Of the node's latest client.
    address: String,
}

/// Locks the image, whose own identity is `id`, for `node`, and gives the tenure. A node that
/// has had one gets that one or nothing.
pub fn take(image: &Image, id: Uuid, node: Uuid, had: Option<Uuid>) -> anyhow::Result<Uuid> {
    // A copy of an image has its note too, so the image is part of what is compared.
    let identity = |tenure: Uuid| Uuid::new_v5(&id, tenure.as_bytes());
    let own_note = || {
        let note = read_note(image)?.filter(|note| note.node == node);
        ensure!(had.is_none() || had == note.as_ref().map(|note| identity(note.tenure)), Lost);
        Ok(note)
    };
    ensure!(
        image.features()? & FEATURE_EXCLUSIVE_LOCK != 0,
        "the image has no lock to keep other writers out: \
         run `rbd feature enable POOL/IMAGE exclusive-lock`"
    );
    let note = own_note()?;
    if let Some(owner) = found(image.lock_owner()).context("cannot ask who has the image")? {
        if note.is_some_and(|note| note.address == owner) {
            // An old connection of this process may let go by itself in the meantime.
            found(image.break_lock(&CString::new(owner)?)).context(
                "cannot blocklist the previous client: does the user have `mon 'profile rbd'`?",
            )?;
        } else if image.watchers()?.contains(&owner) {
            // Asked for the lock, a running QEMU would hand it over.
            bail!("the image is in use by {owner} (if that has died, Ceph notices within 30 s)");
        }
    }
    // This also blocklists a holder that Ceph knows to be dead.
    match image.lock() {
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
            bail!("the image is in use by another client, or is read-only")
        }
        result => result.context("cannot lock the image")?,
    }
    let address = image.lock_owner()?;
    // Only now can the note change no more.
    let kept = had.and(own_note()?).map(|note| note.tenure);
    let tenure = kept.unwrap_or_else(|| Uuid::new_v5(&node, address.as_bytes()));
    let note = CString::new(format!("{node} {tenure} {address}"))?;
    image.set_metadata(NOTE, &note).context("cannot write the image's metadata")?;
    Ok(identity(tenure))
}

fn read_note(image: &Image) -> anyhow::Result<Option<Note>> {
    let text = found(image.metadata(NOTE)).context("cannot read the image's metadata")?;
    Ok(text.and_then(|text| {
        let mut words = text.split(' ');
        let (node, tenure) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Note { node, tenure, address: words.next()?.into() })
    }))
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
