//! Adds files to Redox's initfs.
//!
//! The archive starts with a header and the code that boots from it, which must stay where they are.
//! All else is found by offsets from the header, so new data and new tables go to the end.

use anyhow::{Context as _, ensure};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const MAGIC: [u8; 8] = *b"RedoxFtw";
const FILE: u32 = 0;
const PROGRAM: u32 = 1;
const FOLDER: u32 = 2;
const UNKNOWN: &str = "its initfs has a format that this vblk does not know";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    inodes_offset: U32,
    size: U64,
    page_size: U16,
    root: U16,
    inode_count: U16,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Inode {
    kind: U32,
    len: U32,
    offset: U32,
}

/// A folder's content is a list of these.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Entry {
    inode: U16,
    name_len: U16,
    name_offset: U32,
}

pub struct Initfs {
    bytes: Vec<u8>,
    header: Header,
    inodes: Vec<Inode>,
    has_changed: bool,
}

impl Initfs {
    pub fn parse(bytes: Vec<u8>) -> anyhow::Result<Self> {
        let (header, _) = Header::read_from_prefix(&bytes).ok().context(UNKNOWN)?;
        let is_known = header.magic == MAGIC
            && header.size.get() == bytes.len() as u64
            && header.page_size.get().is_power_of_two();
        ensure!(is_known, UNKNOWN);
        let table = bytes.get(header.inodes_offset.get() as usize..).context(UNKNOWN)?;
        let inodes = <[Inode]>::ref_from_prefix_with_elems(table, header.inode_count.into());
        let inodes = inodes.ok().context(UNKNOWN)?.0.to_vec();
        Ok(Self { bytes, header, inodes, has_changed: false })
    }

    /// An archive with nothing to boot, and only these empty folders. Parents come first.
    pub fn with_folders(folders: &[&str]) -> anyhow::Result<Self> {
        let header = Header {
            magic: MAGIC,
            inodes_offset: 0.into(),
            size: 0.into(),
            page_size: 4096.into(),
            root: 0.into(),
            inode_count: 0.into(),
        };
        let root = Inode { kind: FOLDER.into(), len: 0.into(), offset: 0.into() };
        let mut this =
            Self { bytes: header.as_bytes().into(), header, inodes: vec![root], has_changed: true };
        folders.iter().try_for_each(|folder| this.put(folder, FOLDER, &[]))?;
        Ok(this)
    }

    fn range(&self, offset: U32, len: u32) -> anyhow::Result<&[u8]> {
        self.bytes
            .get(offset.get() as usize..)
            .and_then(|it| it.get(..len as usize))
            .context(UNKNOWN)
    }

    fn content(&self, inode: usize) -> anyhow::Result<&[u8]> {
        let inode = self.inodes.get(inode).context(UNKNOWN)?;
        self.range(inode.offset, inode.len.get())
    }

    fn entries(&self, folder: usize) -> anyhow::Result<&[Entry]> {
        ensure!(self.inodes.get(folder).is_some_and(|it| it.kind == FOLDER), UNKNOWN);
        <[Entry]>::ref_from_bytes(self.content(folder)?).ok().context(UNKNOWN)
    }

    fn find(&self, path: &str) -> anyhow::Result<Option<usize>> {
        let mut inode = usize::from(self.header.root);
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let is_it = |it: &&Entry| {
                self.range(it.name_offset, it.name_len.into()).is_ok_and(|it| it == name.as_bytes())
            };
            let Some(entry) = self.entries(inode)?.iter().find(is_it) else { return Ok(None) };
            inode = entry.inode.into();
        }
        Ok(Some(inode))
    }

    pub fn read(&self, path: &str) -> anyhow::Result<Option<&[u8]>> {
        self.find(path)?.map(|inode| self.content(inode)).transpose()
    }

    pub fn has(&self, path: &str) -> anyhow::Result<bool> {
        Ok(self.find(path)?.is_some())
    }

    /// Returns where it is. Programs are mapped in place, so everything starts on a page.
    fn append(&mut self, content: &[u8]) -> anyhow::Result<U32> {
        let offset = self.bytes.len().next_multiple_of(self.header.page_size.into());
        self.bytes.resize(offset, 0);
        self.bytes.extend(content);
        self.has_changed = true;
        u32::try_from(self.bytes.len()).context("its initfs would be too large")?;
        Ok(u32::try_from(offset)?.into())
    }

    fn new_inode(&mut self, kind: u32, content: &[u8]) -> anyhow::Result<Inode> {
        Ok(Inode {
            kind: kind.into(),
            offset: self.append(content)?,
            len: u32::try_from(content.len())?.into(),
        })
    }

    /// Makes or replaces a file, in a folder that exists. It can be run if it is an ELF file.
    pub fn add(&mut self, path: &str, content: &[u8]) -> anyhow::Result<()> {
        if self.read(path)? == Some(content) {
            return Ok(());
        }
        self.put(path, if content.starts_with(b"\x7fELF") { PROGRAM } else { FILE }, content)
    }

    fn put(&mut self, path: &str, kind: u32, content: &[u8]) -> anyhow::Result<()> {
        let inode = self.new_inode(kind, content)?;
        if let Some(old) = self.find(path)? {
            self.inodes[old] = inode;
            return Ok(());
        }
        let (folder_path, name) = path.rsplit_once('/').unwrap_or(("", path));
        let folder =
            self.find(folder_path)?.with_context(|| format!("its initfs has no {folder_path}"))?;
        let mut entries = self.entries(folder)?.to_vec();
        entries.push(Entry {
            inode: u16::try_from(self.inodes.len())?.into(),
            name_len: u16::try_from(name.len())?.into(),
            name_offset: self.append(name.as_bytes())?,
        });
        self.inodes.push(inode);
        self.inodes[folder] = self.new_inode(FOLDER, entries.as_bytes())?;
        Ok(())
    }

    pub fn into_bytes(mut self) -> anyhow::Result<Vec<u8>> {
        if self.has_changed {
            let inodes = std::mem::take(&mut self.inodes);
            self.header.inodes_offset = self.append(inodes.as_bytes())?;
            self.header.inode_count = u16::try_from(inodes.len())?.into();
            self.append(&[])?;
            self.header.size = (self.bytes.len() as u64).into();
            self.bytes[..size_of::<Header>()].copy_from_slice(self.header.as_bytes());
        }
        Ok(self.bytes)
    }
}
