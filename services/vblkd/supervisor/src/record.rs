//! The record's file. It is JSON, and is replaced whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};

use vblk_supervisor_core::{Record, RecordFailure};

/// How every record starts, up to the value that [`void_notes`] changes in place.
const START: &[u8] = b"{\n  \"notes_hold\": ";

#[derive(Deserialize, Serialize)]
struct Stored {
    notes_hold: Option<bool>,
    /// Where the file was written.
    path: String,
    nodes: Record,
}

/// A missing file is an empty record.
pub fn read(path: &Path) -> anyhow::Result<Record> {
    let stored = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Record::default()),
        text => text.and_then(|text| Ok(serde_json::from_slice::<Stored>(&text)?)),
    };
    let Stored { notes_hold, path: written_at, mut nodes } = stored.with_context(|| {
        format!(
            "the record {} cannot be read (once every drive is mounted, you can remove it)",
            path.display()
        )
    })?;
    if notes_hold != Some(true) {
        nodes.forget_notes();
    }
    if Path::new(&written_at).canonicalize().is_ok_and(|it| Some(it) != path.canonicalize().ok()) {
        nodes.make_distinct();
    }
    Ok(nodes)
}

/// What the other records in the same folder say of stores. A config that has been renamed left
/// its own among them.
pub fn neighbours(path: &Path) -> Vec<Record> {
    let entries = path.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten();
    let paths = entries.flatten().map(|entry| entry.path());
    let others = paths.filter(|other| other.extension() == path.extension() && other.is_file());
    let mut records: Vec<_> = others.filter_map(|other| read(&other).ok()).collect();
    records.iter_mut().for_each(Record::make_distinct);
    records
}

pub fn write(path: &Path, record: Record) -> Result<(), RecordFailure> {
    let stored = Stored { notes_hold: Some(true), path: path.display().to_string(), nodes: record };
    let write = || {
        fs::create_dir_all(path.parent().ok_or(ErrorKind::InvalidInput)?)?;
        replace(path, (serde_json::to_string_pretty(&stored)? + "\n").as_bytes())
    };
    write().map_err(|error| RecordFailure {
        message: format!("the record {} cannot be written: {error}", path.display()),
        has_old_notes: path.exists()
            && void_notes(path).or_else(|_| fs::remove_file(path)).is_err(),
    })
}

/// Works on a full file system too, as it takes no new block.
fn void_notes(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut start = [0; START.len()];
    file.read_exact_at(&mut start, 0)?;
    if start != START {
        return Err(ErrorKind::InvalidData.into());
    }
    file.write_all_at(b"null", START.len() as u64)?;
    file.sync_all()
}

/// Gives a file new content, durably and in one step. Only its owner can read it.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let new = path.with_added_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
    let written = file.write_all(content).and_then(|()| file.sync_all());
    written.and_then(|()| fs::rename(&new, path)).inspect_err(|_| drop(fs::remove_file(&new)))?;
    // Not every system can sync a folder.
    let _ = path.parent().map(|folder| File::open(folder).and_then(|it| it.sync_all()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn failed_write_leaves_the_stores_known_and_voids_the_notes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("vblk.record");
        let with = |notes| {
            serde_json::from_value::<Record>(json!({"m": {"identity": "it", "notes": notes}}))
                .unwrap()
        };
        write(&path, with(json!(1))).unwrap();
        assert_eq!(read(&path).unwrap(), with(json!(1)));
        fs::create_dir(folder.path().join("vblk.record.new")).unwrap();
        assert!(!write(&path, with(json!(2))).unwrap_err().has_old_notes);
        assert_eq!(read(&path).unwrap(), with(json!(null)));
    }
}
