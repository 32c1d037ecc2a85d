//! `vblk crypt`: a LUKS volume's passphrases.
//!
//! They are hashed here, where that holds up no guest. The volume key stays in crypt.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use vblk_config::{Config, Kind};
use vblk_crypt::keys::{Listing, Proof};
use vblk_crypt::luks::{self, SALT_SIZE};
use vblk_function::process::MAX_SECRET;
use vblkd::supervisor::Passphrase;
use vblkd::{control, terminal};
use zeroize::Zeroizing;

use crate::client::{Call, misuse, with_unlocked_node};
use crate::render::print;

#[derive(Subcommand)]
pub enum Command {
    /// Add a passphrase, given any that is there
    #[command(name = "add-key")]
    Add(Both),
    /// Replace a passphrase
    #[command(name = "change-key")]
    Change(Both),
    /// Remove a passphrase, unless it is the last
    #[command(name = "remove-key")]
    Remove(Old),
}

#[derive(Args)]
pub struct Old {
    /// A crypt node
    name: String,
    /// All of it is the existing passphrase; - is standard input [default: the config's key_file, or ask]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Ask for the existing passphrase, even if the config has a key_file
    #[arg(long, conflicts_with = "key_file")]
    ask: bool,
}

#[derive(Args)]
pub struct Both {
    #[command(flatten)]
    old: Old,
    /// All of it is the new passphrase; - is standard input [default: ask]
    #[arg(long, value_name = "FILE")]
    new_key_file: Option<PathBuf>,
    /// Rounds of PBKDF2, or passes of Argon2, for the new passphrase
    #[arg(long, value_name = "COUNT")]
    pbkdf_force_iterations: Option<u32>,
}

#[allow(dead_code)]
pub fn hash(_role: &str) -> anyhow::Result<()> {
    Ok(())
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    let (method, old, both) = match &command {
        Command::Add(both) => ("crypt.add-key", &both.old, Some(both)),
        Command::Change(both) => ("crypt.change-key", &both.old, Some(both)),
        Command::Remove(old) => ("crypt.remove-key", old, None),
    };
    let (config, name) = (Config::load(path)?, &old.name);
    let Kind::Crypt(crypt) = &config.nodes[control::find(&config, name, "crypt")?].kind else {
        unreachable!("it was found by its kind")
    };
    let title = format!("crypt \"{name}\"");
    if crypt.plain {
        return Err(misuse(format!("{title} is plain: it has no header, and so no passphrases")));
    }
    let removes = !matches!(command, Command::Add(_));
    let passphrase = match old.key_file.as_ref().or(crypt.key_file.as_ref().filter(|_| !old.ask)) {
        Some(file) => read(file)?,
        None => ask("--key-file", |prompt| prompt.ask(&format!("Passphrase for {title}")))?,
    };
    let new_file = both.and_then(|both| both.new_key_file.as_deref());
    let new = new_file.map(read).transpose()?;

    // First by itself, so that nobody types a new passphrase in vain.
    let find = |call: Call| find_slots(call, name, &passphrase, removes);
    let (listing, proofs) = with_unlocked_node(path, "crypt", name, Some(&passphrase), find)?;
    let holds_it = |file: &&Path| {
        file.is_file() && read(file).is_ok_and(|held| held.bytes == passphrase.bytes)
    };
    let outdated = crypt.key_file.as_deref().filter(|_| removes).filter(holds_it);

    let Some(both) = both else {
        ensure!(proofs.len() < listing.slots.len(), "{title}: {}", luks::Error::LastKey);
        if let Some(file) = outdated {
            bail!(
                "{title}: that is the passphrase in its `key_file`, which `vblk up` needs. First \
                 point `key_file` at a file with another one, or take it out of the config to be \
                 asked; then run `vblk crypt remove-key {name} --key-file {}`",
                file.display()
            );
        }
        let remove = |call: Call| call(method, json!({"node": name, "old": proofs}));
        with_unlocked_node(path, "crypt", name, Some(&passphrase), remove)?;
        return print(&format!("removed a passphrase of {name}\n"));
    };

    let usual = crypt.pbkdf.as_deref().map(str::parse).transpose()?.unwrap_or_default();
    let mut pbkdf = listing.pbkdf(usual)?;
    if let Some(count) = both.pbkdf_force_iterations {
        pbkdf = pbkdf.with_iterations(count).map_err(|error| misuse(error.to_string()))?;
    }
    let question = format!("New passphrase for {title}");
    let new = new.map_or_else(|| ask("--new-key-file", |prompt| prompt.ask_new(&question)), Ok)?;
    ensure!(!new.bytes.is_empty(), "{} is empty", new.name);
    let outdated = outdated.filter(|_| new.bytes != passphrase.bytes);
    let advice = outdated.map(|file| {
        let (file, how) = (file.display(), new_file.filter(|it| it.is_file()));
        let how = match how {
            Some(new) => format!("run `cp {} {file}`", new.display()),
            None => "write the new passphrase to it, without a newline".into(),
        };
        format!(
            "before the next `vblk up`, {how}, or take `key_file` out of the config to be asked"
        )
    });
    let write = |call: Call| {
        let mut salt = [0; SALT_SIZE];
        vblk_os::process::random(&mut salt)?;
        let new = listing.new_slot(pbkdf, salt, &new.bytes)?;
        call(method, json!({"node": name, "old": proofs, "new": new}))
    };
    let result = with_unlocked_node(path, "crypt", name, Some(&passphrase), write);
    if let Some((file, advice)) = outdated.map(Path::display).zip(advice) {
        match result {
            Ok(_) => log::warn!("{file} no longer opens {title}: {advice}"),
            Err(_) => {
                log::warn!("if the change was made, {file} no longer opens {title}: {advice}")
            }
        }
    }
    result?;
    print(&format!("{} a passphrase of {name}\n", if removes { "changed" } else { "added" }))
}

/// The first slot that `passphrase` opens, or `all`: one that is removed must open none.
fn find_slots(
    call: Call,
    node: &str,
    passphrase: &Passphrase,
    all: bool,
) -> anyhow::Result<(Listing, Vec<Proof>)> {
    let listing: Listing = serde_json::from_value(call("crypt.slots", json!({"node": node}))?)?;
    let mut found = Vec::new();
    for proof in listing.proofs(&passphrase.bytes) {
        let proof = proof?;
        if call("crypt.test-key", json!({"node": node, "key": proof}))? == true {
            found.push(proof);
            if !all {
                break;
            }
        }
    }
    let newline = " (the file ends in a newline: was that meant?)";
    let hint = if passphrase.bytes.ends_with(b"\n") { newline } else { "" };
    ensure!(!found.is_empty(), "crypt \"{node}\": {} opens no key slot{hint}", passphrase.name);
    Ok((listing, found))
}

fn read(path: &Path) -> anyhow::Result<Passphrase> {
    let (name, file): (_, io::Result<Box<dyn Read>>) = match path.to_str() {
        Some("-") => ("standard input".into(), Ok(Box::new(io::stdin()))),
        _ => (path.display().to_string(), File::open(path).map(|file| Box::new(file) as _)),
    };
    // Sized once, so that no copy is left behind by a vector that grows.
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_SECRET + 64));
    file.and_then(|file| file.take(MAX_SECRET as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("{name} cannot be read"))?;
    ensure!(bytes.len() <= MAX_SECRET, "{name} is larger than 8 MiB");
    Ok(Passphrase { name, bytes: Arc::new(bytes) })
}

fn ask(
    option: &str,
    ask: impl FnOnce(terminal::Prompt) -> anyhow::Result<Zeroizing<Vec<u8>>>,
) -> anyhow::Result<Passphrase> {
    let (_hidden, prompt) = terminal::open().map_err(|error| anyhow!("{error:#}; use {option}"))?;
    Ok(Passphrase { name: "the passphrase".into(), bytes: Arc::new(ask(prompt)?) })
}
