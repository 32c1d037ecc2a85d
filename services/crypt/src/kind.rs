//! `[crypt.NAME]` in a config: its keys, and what the rest of vblk may know of such a node.

use serde::{Deserialize, Serialize};
use vblk_config::{Entry, Fault, Header, Home, Key, Layer, LayerKind, Table};
use vblk_function::process::run;

pub const KIND: LayerKind = LayerKind { name: "crypt", parse, run: run::<crate::Crypt> };

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Settings {
    /// There is no header, and the key file is the key.
    pub plain: bool,
    /// Whether a new header is LUKS1. Both versions open.
    #[serde(default)]
    pub luks1: bool,
    pub sector_size: Option<u32>,
    /// How a new header hashes its passphrase: `argon2id`, `argon2i` or `pbkdf2`.
    pub pbkdf: Option<String>,
    /// In place of the usual cost. The config has no key for it.
    pub iterations: Option<u32>,
    pub allow_discards: bool,
    /// On a snapshot: the header that the volume has today. If that has the snapshot's volume key,
    /// only its key slots are tried. The process gets it with its key, and not from the config.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub live_header: Option<vblk_luks::Excerpt>,
}

fn parse(table: &Table, home: &Home) -> Result<Layer, Fault> {
    table.only(&["on", "key_file", "format", "sector_size", "pbkdf", "allow_discards"])?;
    let format = table.optional("format", |entry| entry.one_of(&["luks2", "luks1", "plain"]))?;
    let format = format.unwrap_or("luks2");
    let plain = format == "plain";
    if plain {
        table.required("key_file", &format!("\"{}.key\"", table.name))?;
    }
    let file = table.optional("key_file", |entry| home.path(entry))?;
    let settings = Settings {
        plain,
        luks1: format == "luks1",
        sector_size: table.optional("sector_size", |entry| sector_size(entry, format))?,
        pbkdf: table.optional("pbkdf", |entry| pbkdf(entry, format))?,
        allow_discards: table.flag("allow_discards")?,
        ..Settings::default()
    };
    // A header says how its data is to be read. Without one, any key "opens" the volume.
    let identity = match plain {
        true => format!("plain, with the key {file:?} and sectors of {:?}", settings.sector_size),
        false => String::new(),
    };
    let key_source = file.as_ref().map_or("asks".into(), |path| path.display().to_string());
    Ok(Layer {
        changes_data: true,
        header: if plain { Header::None } else { Header::Key },
        key: Some(Key { file }),
        identity,
        follows_readers: true,
        facts: vec![format.into(), key_source],
        ..Layer::new(KIND.name, &settings)
    })
}

fn sector_size(entry: &Entry, format: &str) -> Result<u32, Fault> {
    match entry.power_of_two(512..=4096)? {
        size if format == "luks1" && size != 512 => Err(not_in_luks1(entry, "512")),
        size => Ok(size),
    }
}

fn pbkdf(entry: &Entry, format: &str) -> Result<String, Fault> {
    if format == "plain" {
        return Err(entry
            .key_fault("`pbkdf` does not apply to format = \"plain\"")
            .help("remove it: the key file is the key itself, and is not hashed"));
    }
    match entry.one_of(&["argon2id", "argon2i", "pbkdf2"])? {
        name if format == "luks1" && name != "pbkdf2" => Err(not_in_luks1(entry, "\"pbkdf2\"")),
        name => Ok(name.to_owned()),
    }
}

fn not_in_luks1(entry: &Entry, only: &str) -> Fault {
    let fault = entry.fault(format!("LUKS1 has only {} = {only}", entry.key));
    fault.help("remove it, or use format = \"luks2\"")
}
