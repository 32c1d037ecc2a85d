//! Typed access to TOML tables and values. Every refusal points at the text that caused it.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use crate::error::{Fault, Span, quote, suggest};
use crate::size::{format_size, parse_rounded};

/// One `key = value`, or one element of such a value.
#[derive(Clone)]
pub struct Entry<'a> {
    pub key: &'a str,
    pub(crate) key_span: Span,
    pub(crate) value: &'a DeValue<'a>,
    pub(crate) span: Span,
}

/// A table's entries, in the order of the file.
pub(crate) fn entries<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let mut entries: Vec<_> = (table.iter())
        .map(|(key, value)| Entry {
            key: key.get_ref(),
            key_span: key.span(),
            value: value.get_ref(),
            span: value.span(),
        })
        .collect();
    entries.sort_by_key(|entry| entry.key_span.start);
    entries
}

impl<'a> Entry<'a> {
    pub fn fault(&self, message: impl Into<String>) -> Fault {
        Fault::new(&self.span, message)
    }

    /// A fault that points at the key, and not at its value.
    pub fn key_fault(&self, message: impl Into<String>) -> Fault {
        Fault::new(&self.key_span, message)
    }

    pub fn must_be(&self, wanted: &str) -> Fault {
        self.fault(format!("`{}` must be {wanted}", self.key))
    }

    pub fn string(&self) -> Result<&'a str, Fault> {
        self.value.as_str().ok_or_else(|| self.must_be("a string, in quotes"))
    }

    pub fn boolean(&self) -> Result<bool, Fault> {
        self.value.as_bool().ok_or_else(|| self.must_be("true or false, without quotes"))
    }

    pub fn one_of(&self, choices: &[&str]) -> Result<&'a str, Fault> {
        let word = self.string()?;
        if choices.contains(&word) {
            return Ok(word);
        }
        let message = format!("`{}` cannot be {}", self.key, quote(word));
        Err(self.fault(message).help(suggest(word, "choices", choices)))
    }

    /// The elements of a list. Any other value counts as a list of one.
    pub fn list(&self) -> Vec<Self> {
        let Some(items) = self.value.as_array() else {
            return vec![self.clone()];
        };
        (items.iter())
            .map(|item| Self { value: item.get_ref(), span: item.span(), ..self.clone() })
            .collect()
    }

    /// The entries of a value that is a table.
    pub fn table(&self) -> Option<Vec<Self>> {
        self.value.as_table().map(entries)
    }

    pub fn integer(&self) -> Option<u64> {
        let integer = self.value.as_integer()?;
        u64::from_str_radix(integer.as_str(), integer.radix()).ok()
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Result<T, Fault>
    where
        T: TryFrom<u64> + PartialOrd + Display,
    {
        let number =
            self.integer().and_then(|it| it.try_into().ok()).filter(|it| range.contains(it));
        let (least, most) = range.into_inner();
        number.ok_or_else(|| {
            self.must_be(&format!("a number from {least} to {most}, without quotes"))
        })
    }

    /// Bytes rounded down, and whether that is exact. A string may end in `suffix`.
    fn size(&self, suffix: &str) -> Result<(u64, bool), Fault> {
        match (self.value.as_str(), self.integer()) {
            (Some(text), _) => {
                parse_rounded(text.strip_suffix(suffix).unwrap_or(text)).map_err(|e| self.fault(e))
            }
            (_, Some(bytes)) => Ok((bytes, true)),
            _ => Err(self.must_be("a size: a whole number of bytes, or a string such as \"4G\"")),
        }
    }

    pub fn timeout(&self) -> Result<Duration, Fault> {
        let text = self.value.as_str().map(|it| it.trim().trim_end_matches('s').trim());
        let seconds = self.integer().or(text.and_then(|it| it.parse().ok()));
        let seconds = seconds.filter(|it| (1..=3600).contains(it));
        seconds
            .map(Duration::from_secs)
            .ok_or_else(|| self.must_be("1 to 3600 seconds, as in 5 or \"5s\""))
    }

    /// Bytes a second.
    pub fn rate(&self) -> Result<u64, Fault> {
        match self.size("/s")? {
            (0, _) => Err(self
                .must_be("above zero")
                .help("give a size a second, such as \"100M\", or remove it")),
            (bytes, _) => Ok(bytes),
        }
    }

    /// The size of a file or a volume: whole sectors, at least one.
    pub fn capacity(&self, max: u64) -> Result<u64, Fault> {
        let (bytes, exact) = self.size("")?;
        if bytes > max {
            return Err(self.must_be(&format!("at most {}", format_size(max))));
        }
        match bytes - bytes % 512 {
            0 => Err(self
                .must_be("at least 512 bytes")
                .help("a bare number is bytes; add a unit, as in \"4G\"")),
            below if below == bytes && exact => Ok(bytes),
            below => Err(self
                .must_be("a multiple of 512 bytes")
                .help(format!("the nearest valid sizes are {below} and {}", below + 512))),
        }
    }

    /// The same, or zero.
    pub fn offset(&self, max: u64) -> Result<u64, Fault> {
        if self.size("")? == (0, true) { Ok(0) } else { self.capacity(max) }
    }

    pub fn power_of_two(&self, range: RangeInclusive<u32>) -> Result<u32, Fault> {
        let (bytes, exact) = self.size("")?;
        let valid = |n: &u32| exact && n.is_power_of_two() && range.contains(n);
        u32::try_from(bytes).ok().filter(valid).ok_or_else(|| {
            let [low, high] = [range.start(), range.end()].map(|&n| format_size(n.into()));
            self.must_be(&format!("a power of two from {low} to {high}"))
        })
    }
}

/// The body of one `[KIND.NAME]`.
pub struct Table<'a> {
    pub kind: &'a str,
    pub name: &'a str,
    /// Where the name is.
    pub(crate) span: Span,
    pub(crate) entries: Vec<Entry<'a>>,
}

impl<'a> Table<'a> {
    /// Call this first: a misspelt key explains a missing one.
    pub fn only(&self, keys: &[&str]) -> Result<(), Fault> {
        let Some(entry) = self.entries.iter().find(|entry| !keys.contains(&entry.key)) else {
            return Ok(());
        };
        let help = match entry.key {
            key if crate::source::TOP_KEYS.contains(&key) => {
                format!("move `{key}` above the first table")
            }
            key => suggest(key, &format!("keys of a {}", self.kind), keys),
        };
        let message = format!("unknown key {} in [{}.{}]", quote(entry.key), self.kind, self.name);
        Err(Fault::new(&entry.key_span, message).help(help))
    }

    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Entry<'a>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.get(key).map(read).transpose()
    }

    pub fn required(&self, key: &str, example: &str) -> Result<&Entry<'a>, Fault> {
        self.get(key).ok_or_else(|| {
            Fault::new(&self.span, format!("[{}.{}] has no `{key}`", self.kind, self.name))
                .help(format!("add a line such as {key} = {example}"))
        })
    }

    pub fn flag(&self, key: &str) -> Result<bool, Fault> {
        self.get(key).map_or(Ok(false), Entry::boolean)
    }
}
