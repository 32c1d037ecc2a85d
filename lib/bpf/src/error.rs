//! Why an object is refused. Each message reads well after the file's name.

use crate::{MAX_INSTRUCTIONS, MAX_MAP_BYTES, MAX_MAPS, MAX_OBJECT};

const COMPILE: &str = "`clang -target bpf -O2 -c`";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is larger than {} MiB", MAX_OBJECT >> 20)]
    TooLarge,
    #[error("it is empty")]
    Empty,
    #[error("it is text, not an object: compile it with {COMPILE}")]
    Text,
    #[error("it is LLVM bitcode, not an object: compile without -emit-llvm and -flto")]
    Bitcode,
    #[error("it is not an ELF object: make one with {COMPILE}")]
    NotElf,
    #[error("it was compiled for {0}, not for BPF: use {COMPILE}")]
    Processor(String),
    #[error("it is big-endian BPF: compile with `-target bpfel`")]
    BigEndian,
    #[error("it has been linked: give the object that {COMPILE} makes")]
    Linked,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has no function `{entry}` (its global functions: {found})")]
    NoEntry { entry: String, found: String },
    #[error("its function `{0}` must not be static")]
    StaticEntry(String),
    #[error("it has {0} instructions, and the limit is {MAX_INSTRUCTIONS}")]
    TooManyInstructions(usize),
    #[error("it has {0} maps (writable global or static variables), and the limit is {MAX_MAPS}")]
    TooManyMaps(usize),
    #[error("its maps take {0} bytes, and the limit is {MAX_MAP_BYTES}")]
    MapsTooLarge(u64),
    #[error("{instruction}: {why}")]
    Instruction { instruction: String, why: String },
    #[error("the data in `{place}`: {why}")]
    Data { place: String, why: String },
}

impl Error {
    pub(crate) fn damaged(how: impl ToString) -> Self {
        Self::Damaged(how.to_string())
    }
}
