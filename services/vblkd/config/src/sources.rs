//! The files of a config: `STEM.toml`, and its *fragments*, which are `STEM.d/NAME.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::error::Error;
use crate::identity::Resolver;
use crate::layer::LayerKind;
use crate::load::{MAX_NODES, too_many_nodes};
use crate::paths::{Home, fragment_name, fragments_of};
use crate::source::{Parser, Source};
use crate::text::{self, Text};

/// The name that the main file goes by. No fragment has it, and it sorts first.
pub const MAIN: &str = "";

const MAX_BYTES_IN_ALL: usize = 32 << 20;

/// Each file has been checked alone; [`Sources::link`] checks them together. Clones share the files.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub(crate) home: Arc<Home>,
    pub(crate) kinds: &'static [LayerKind],
    files: BTreeMap<Arc<str>, Arc<Known>>,
}

#[derive(Debug)]
struct Known {
    source: Arc<Source>,
    /// What the file looked like when it was last seen to have this source's text.
    stamp: Mutex<Option<Stamp>>,
}

/// Differs after any change to a file, and between two files.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stamp {
    inode: u64,
    len: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            inode: file.ino(),
            len: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

impl Sources {
    /// Reads the config at `path`, with its fragments.
    pub fn read(path: &Path, kinds: &'static [LayerKind]) -> Result<Self, Error> {
        // First, so that a missing folder is reported as a missing config.
        path.metadata().map_err(|error| text::unreadable(path, &error))?;
        Self { home: Arc::new(Home::find(path)?), kinds, files: BTreeMap::new() }.read_changed(path)
    }

    /// The files as they are now. Only those that have changed are read.
    pub fn read_again(&self) -> Result<Self, Error> {
        self.read_changed(&self.home.config)
    }

    fn read_changed(&self, path: &Path) -> Result<Self, Error> {
        let mut parser = self.parser();
        let found = path.metadata().map_err(|error| text::unreadable(path, &error))?;
        let mut all = vec![(MAIN.into(), path.to_owned(), Stamp::of(&found))];
        all.extend(list(&fragments_of(path))?);

        let mut files = Vec::with_capacity(all.len());
        let mut nodes = 0;
        let mut bytes = 0;
        for (name, path, stamp) in all {
            let known = match self.read_file(&name, &path, stamp, &mut parser) {
                // A command has deleted its disk since the folder was listed.
                Err(_) if *name != *MAIN && !path.exists() => continue,
                other => other?,
            };
            if let Some(node) = known.source.nodes.get(MAX_NODES - nodes) {
                return Err(node.refuse(too_many_nodes(&node.span)));
            }
            nodes += known.source.nodes.len();
            bytes += known.source.text().len();
            if bytes > MAX_BYTES_IN_ALL {
                let message = "with this file, the config's files have more than 32 MiB in all";
                return Err(Error::whole_file(&path, message));
            }
            files.push((name, known));
        }
        Ok(Self { home: self.home.clone(), kinds: self.kinds, files: files.into_iter().collect() })
    }

    /// `stamp` was taken before the read, so a change during it is noticed the next time.
    fn read_file(
        &self,
        name: &str,
        path: &Path,
        stamp: Stamp,
        parser: &mut Parser,
    ) -> Result<Arc<Known>, Error> {
        let known = self.files.get(name);
        if let Some(known) = known.filter(|it| *it.stamp.lock().expect("no panic") == Some(stamp)) {
            return Ok(known.clone());
        }
        let file = text::read(path)?;
        if let Some(known) = known.filter(|it| it.source.text() == file.text) {
            *known.stamp.lock().expect("no panic") = Some(stamp);
            return Ok(known.clone());
        }
        let source = Arc::new(parser.parse(file, name == MAIN)?);
        Ok(Arc::new(Known { source, stamp: Mutex::new(Some(stamp)) }))
    }

    fn parser(&self) -> Parser<'_> {
        Parser { home: &self.home, layers: self.kinds, resolver: Resolver::default() }
    }

    /// The folder that has the fragments. It need not exist.
    pub fn folder(&self) -> PathBuf {
        fragments_of(&self.home.config)
    }

    /// Where the fragment of this name is, or would be.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.folder().join(format!("{name}.toml"))
    }

    /// Checks `text` by itself, as if it were the fragment of this name.
    pub fn parse_fragment(&self, name: &str, text: String) -> Result<Arc<Source>, Error> {
        self.parser().parse(Text { path: self.path_of(name), text }, false).map(Arc::new)
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Source>> {
        self.files.get(name).map(|known| &known.source)
    }

    /// Replaces, adds or removes a file, in memory only.
    pub fn set(&mut self, name: &str, source: Option<Arc<Source>>) {
        match source {
            Some(source) if self.get(name).is_some_and(|old| Arc::ptr_eq(old, &source)) => {}
            Some(source) => {
                self.files.insert(name.into(), Arc::new(Known { source, stamp: Mutex::new(None) }));
            }
            None => drop(self.files.remove(name)),
        }
    }

    /// Each file with its name: the main one, and then the fragments by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Source)> {
        self.files.iter().map(|(name, known)| (&**name, &*known.source))
    }

    /// The names of the files that only one of the two has, or whose texts differ.
    pub fn differences(&self, other: &Self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let mut theirs = other.iter().peekable();
        for (name, ours) in self.iter() {
            while let Some((only_theirs, _)) = theirs.next_if(|(it, _)| *it < name) {
                names.insert(only_theirs.to_owned());
            }
            let same_name = theirs.next_if(|(it, _)| *it == name);
            if same_name.is_none_or(|(_, it)| !std::ptr::eq(it, ours) && it.text() != ours.text()) {
                names.insert(name.to_owned());
            }
        }
        names.extend(theirs.map(|(name, _)| name.to_owned()));
        names
    }
}

/// The fragments in a folder, by name.
fn list(folder: &Path) -> Result<Vec<(Arc<str>, PathBuf, Stamp)>, Error> {
    let entries = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
        other => other.map_err(|error| text::unreadable(folder, &error))?,
    };
    let mut found = Vec::new();
    for entry in entries {
        let entry = entry.map_err(|error| text::unreadable(folder, &error))?;
        let file_name = entry.file_name();
        let file_name = file_name.to_string_lossy();
        let Some(name) = fragment_name(&file_name) else { continue };
        if found.len() == MAX_NODES {
            let message = format!("a config has at most {MAX_NODES} fragments");
            return Err(Error::whole_file(folder, message));
        }
        let path = entry.path();
        let file = match entry.metadata() {
            Err(error) if error.kind() == NotFound => continue,
            Ok(link) if link.is_symlink() => path.metadata(),
            other => other,
        };
        let file = file.map_err(|error| text::unreadable(&path, &error))?;
        // Opening a named pipe would wait for ever.
        if !file.is_file() {
            return Err(Error::whole_file(&path, "a fragment must be a regular file"));
        }
        found.push((Arc::from(name), path, Stamp::of(&file)));
    }
    found.sort_unstable_by(|a: &(Arc<str>, _, _), b| a.0.cmp(&b.0));
    Ok(found)
}
