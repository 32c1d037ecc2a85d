//! The text of a disk's fragment. A TOML library writes and edits it, so what a user has typed stays
//! a value, and the comments that a person has added stay where they are.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value as Json;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};
use vblk_config::{Config, DISK_KEYS, ValueType, suggest};

use crate::control::Error;

/// Starts the comment that has the parameters which the disk was created with, as JSON.
const CREATED_WITH: &str = "# disk create: ";

/// The keys that commands pass on to an encrypted disk's crypt node.
const CRYPT_KEYS: [(&str, ValueType); 3] = [
    ("allow_discards", ValueType::Flag),
    ("pbkdf", ValueType::Text),
    ("sector_size", ValueType::Text),
];

/// Keys and their new values. `null` and the empty string remove a key.
pub(super) type Keys = BTreeMap<String, Json>;

pub(super) struct Fragment {
    /// The disk's name.
    name: String,
    document: DocumentMut,
}

impl Fragment {
    /// A disk with the default endpoints on a volume of `size` bytes, with a crypt node between if
    /// there is a key file.
    pub fn new(
        config: &Config,
        name: &str,
        pool: &str,
        size: u64,
        key_file: Option<&Path>,
    ) -> Result<Self, Error> {
        let mut document = DocumentMut::new();
        let mut top = format!("{pool}/{name}");
        add_table(&mut document, &["snap", pool, "volumes"])[name] = size_value(size).into();
        if let Some(key_file) = key_file {
            let node = format!("{name}-crypt");
            let crypt = add_table(&mut document, &["crypt", &node]);
            crypt["on"] = std::mem::replace(&mut top, node).into();
            crypt["key_file"] = path_value(config, key_file)?.into();
        }
        let disk = add_table(&mut document, &["disk", name]);
        disk["on"] = top.into();
        for (key, extension) in [("vhost_user", "vhost"), ("nbd", "nbd")] {
            let socket = config.run_dir.join(format!("{name}.{extension}"));
            disk[key] = path_value(config, &socket)?.into();
        }
        Ok(Self { name: name.to_owned(), document })
    }

    pub fn parse(name: &str, text: &str) -> Result<Self, Error> {
        Ok(Self { name: name.to_owned(), document: text.parse().map_err(Error::failed)? })
    }

    pub fn text(&self) -> String {
        self.document.to_string()
    }

    /// The text of a new fragment, which records the parameters that it was made from.
    pub fn text_with(&self, created_with: &Json) -> String {
        format!("{CREATED_WITH}{created_with}\n\n{}", self.document)
    }

    pub fn created_with(text: &str) -> Option<Json> {
        text.lines().find_map(|line| line.strip_prefix(CREATED_WITH)?.parse().ok())
    }

    pub fn set_volume_size(&mut self, pool: &str, size: u64) -> Result<(), Error> {
        let name = self.name.clone();
        let volumes = self.table(&["snap", pool, "volumes"]);
        let volumes = volumes.ok_or_else(|| Error::failed("the fragment lists no volume"))?;
        put(volumes, &name, Some(size_value(size)));
        Ok(())
    }

    /// Checks the keys' names. Their values are checked as the config's.
    pub fn set(&mut self, keys: &Keys) -> Result<(), Error> {
        let name = self.name.clone();
        let below =
            self.table(&["disk", &name]).and_then(|it| Some(it.get("on")?.as_str()?.into()));
        let below: String = below.unwrap_or_default();
        let disk_keys = || DISK_KEYS.iter().filter(|(key, _)| *key != "on");
        for (key, value) in keys {
            let is_it = |(known, _): &&(&str, ValueType)| known == key;
            let (table, (_, value_type)) = if let Some(found) = disk_keys().find(is_it) {
                (self.table(&["disk", &name]), found)
            } else if let Some(found) = CRYPT_KEYS.iter().find(is_it) {
                (self.table(&["crypt", &below]), found)
            } else {
                let known: Vec<_> = disk_keys().chain(&CRYPT_KEYS).map(|(key, _)| *key).collect();
                let help = suggest(key, "keys that can be set", &known);
                return Err(Error::misuse(format!("the key {key:?} cannot be set; {help}")));
            };
            let table = table.ok_or_else(|| {
                Error::misuse(format!("`{key}` is a key of a crypt node, and disk {name} has none"))
            })?;
            put(table, key, typed(key, value, *value_type)?);
        }
        Ok(())
    }

    fn table(&mut self, path: &[&str]) -> Option<&mut dyn TableLike> {
        let root: &mut dyn TableLike = self.document.as_table_mut();
        path.iter().try_fold(root, |table, key| table.get_mut(key)?.as_table_like_mut())
    }
}

/// Only the last table of `path` gets a heading.
fn add_table<'a>(document: &'a mut DocumentMut, path: &[&str]) -> &'a mut Table {
    path.iter().fold(document.as_table_mut(), |parent, key| {
        let mut table = Table::new();
        table.set_implicit(true);
        parent.entry(key).or_insert(Item::Table(table)).as_table_mut().expect("it is a new table")
    })
}

/// Sets or removes a key. The comments around one that is there stay.
fn put(table: &mut dyn TableLike, key: &str, value: Option<Value>) {
    let Some(mut value) = value else { return drop(table.remove(key)) };
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => drop(table.insert(key, Item::Value(value))),
    }
}

/// A string becomes what its key takes, if it reads as that: `serial=7` stays text, and `iops=7` does not.
fn typed(key: &str, value: &Json, value_type: ValueType) -> Result<Option<Value>, Error> {
    let invalid = || Error::misuse(format!("`{key}` cannot be {value}"));
    let text = match value {
        Json::Null => return Ok(None),
        Json::String(text) if text.is_empty() => return Ok(None),
        Json::String(text) => text,
        Json::Bool(flag) => return Ok(Some((*flag).into())),
        Json::Number(number) => return Ok(Some(number.as_i64().ok_or_else(invalid)?.into())),
        Json::Array(items) => {
            let strings: Option<Array> = items.iter().map(Json::as_str).collect();
            return Ok(Some(strings.ok_or_else(invalid)?.into()));
        }
        Json::Object(_) => return Err(invalid()),
    };
    let converted = match value_type {
        ValueType::Text => None,
        ValueType::Number => text.parse::<i64>().ok().map(Value::from),
        ValueType::Flag => text.parse::<bool>().ok().map(Value::from),
        ValueType::List => {
            let listed = serde_json::from_str::<Vec<String>>(text).ok();
            let items = listed.unwrap_or_else(|| text.split(',').map(String::from).collect());
            Some(items.iter().map(|item| item.trim()).collect())
        }
    };
    Ok(Some(converted.unwrap_or_else(|| text.into())))
}

/// In the largest unit that is exact.
fn size_value(bytes: u64) -> Value {
    let power = (bytes.trailing_zeros() as usize / 10).min(4);
    format!("{}{}", bytes >> (10 * power), ["", "K", "M", "G", "T"][power]).into()
}

/// Relative where it can be, so that the stack's folder can move.
fn path_value(config: &Config, path: &Path) -> Result<Value, Error> {
    let inside = config.path.parent().and_then(|folder| path.strip_prefix(folder).ok());
    let path = inside.map_or_else(|| path.to_owned(), |rest| Path::new(".").join(rest));
    let text = path.to_str().map(Value::from);
    text.ok_or_else(|| {
        Error::misuse(format!("{} is not UTF-8, as a config must be", path.display()))
    })
}
