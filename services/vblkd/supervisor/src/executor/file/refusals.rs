//! The reasons not to open or make what is at a file's path.

use std::fs;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{bail, ensure};
use vblk_config::{File, format_size};
use vblk_supervisor_core::{Difference, ExpectedFile};

use super::mark;
use crate::quoted;

/// The name that `qemu-img` has for a format, its file endings and its first bytes.
type ImageFormat = (&'static str, &'static [&'static str], &'static [&'static [u8]]);
const IMAGE_FORMATS: [ImageFormat; 3] = [
    ("qcow2", &["qcow2", "qcow"], &[b"QFI\xfb"]),
    ("vmdk", &["vmdk"], &[b"KDMV", b"COWD", b"# Disk DescriptorFile"]),
    ("vhdx", &["vhdx"], &[b"vhdxfile"]),
];

/// Whether the file is there, or could be made.
pub fn check_can_exist(config: &File) -> anyhow::Result<()> {
    let (path, folder) = (config.path.display(), config.path.parent().unwrap_or(Path::new("/")));
    ensure!(
        config.size.is_some() || config.path.exists(),
        "{path} does not exist (a new file needs a `size`)"
    );
    ensure!(
        folder.is_dir(),
        "{path} cannot be made: the folder {} does not exist",
        folder.display()
    );
    Ok(())
}

/// A guest can write any first bytes to a raw disk, so they alone prove nothing.
pub fn check_is_raw(file: &mut fs::File, path: &Path) -> anyhow::Result<()> {
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let Some((format, _, magics)) =
        IMAGE_FORMATS.iter().find(|(_, endings, _)| endings.iter().any(|it| ending == *it))
    else {
        return Ok(());
    };
    let mut first = Vec::new();
    file.rewind()?;
    io::copy(&mut file.take(512), &mut first)?;
    let [from, to] =
        [path, &path.with_extension("img")].map(|path| quoted(&path.to_string_lossy()));
    ensure!(
        !magics.iter().any(|magic| first.starts_with(magic)),
        "{} is a {format} image, and files must be raw: `qemu-img convert -f {format} -O raw {from} {to}` converts it",
        path.display()
    );
    Ok(())
}

/// Refuses a file that is missing, blank or another, before anything is made or opened.
pub fn check_is_the_same(expected: &ExpectedFile) -> anyhow::Result<()> {
    let ExpectedFile { name, file, has_header, .. } = expected;
    let path = file.path.display();
    let adopt = format!("`vblk adopt {name}` accepts this one");
    let anew = match expected.other_legs.iter().any(|leg| leg.as_ref().is_none_or(|it| it.exists()))
    {
        true => format!("`vblk reload --overwrite {name}` fills a new leg there"),
        false => format!("`vblk forget {name}` starts over with nothing"),
    };
    let is_to_be_made = match file.path.metadata() {
        Err(error) => error.kind() == ErrorKind::NotFound,
        Ok(found) if found.is_file() || found.file_type().is_block_device() => {
            found.is_file() && found.len() == 0
        }
        // Opening it in earnest says what is wrong.
        Ok(_) => return Ok(()),
    };
    if is_to_be_made {
        let state = if file.path.exists() { "is empty" } else { "does not exist" };
        if let Some(owner) = &expected.owner {
            bail!(
                "{path} {state}, but \"{owner}\" has had a store before, so nothing is made in its place; \
                 mount its drive or mend `path`, or else {anew}"
            );
        }
        if let (Some(failure), Some(_)) = (&expected.record_failure, file.size) {
            bail!(
                "{path} {state}, and whether it had data is not known: {failure}; mend that, or else `vblk format {name}` makes it"
            );
        }
        return Ok(());
    }
    let Some(known) = &expected.mark else { return Ok(()) };
    let found = fs::File::open(&file.path).and_then(|it| mark::at_rest(&it, *has_header));
    let (what, instead) = match found.ok().and_then(|it| known.difference_to(&it, *has_header)) {
        None => return Ok(()),
        Some(Difference::Blank) => ("is blank, but has had data".into(), anew),
        Some(_) if expected.may_differ => return Ok(()),
        Some(Difference::CutShort { from }) => {
            (format!("has been cut short from {}", format_size(from)), adopt)
        }
        Some(Difference::Replaced) => ("is not the one that was there before".into(), adopt),
    };
    bail!("{path} {what}; put the right one back, or else {instead}")
}
