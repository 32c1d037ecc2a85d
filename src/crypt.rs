//! `vblk crypt`: a LUKS volume's passphrases.
//!
//! They are hashed here, where that holds up no guest. The volume key stays in crypt.

mod hash;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use vblk_config::{Config, Header, Kind, Layer};
use vblk_crypt::keys::{Listing, Proof};
use vblk_crypt::luks::{self, SALT_SIZE};
use vblk_crypt::passphrase::{check_new, hint, pbkdf_for};
use vblk_function::process::read_secret;
use vblk_os::process::secret;
use vblk_supervisor::Passphrase;
use vblk_supervisor::{control, terminal};
use zeroize::Zeroizing;

use crate::client::{Call, misuse, with_unlocked_node};
use crate::render::print;
pub use hash::hash;

/// It only passes calls on, until a process says that it handles keys.
#[global_allocator]
static ALLOCATOR: secret::Allocator = secret::Allocator;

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

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    let (method, old, both) = match &command {
        Command::Add(both) => ("crypt.add-key", &both.old, Some(both)),
        Command::Change(both) => ("crypt.change-key", &both.old, Some(both)),
        Command::Remove(old) => ("crypt.remove-key", old, None),
    };
    let (config, name) = (Config::load(path, vblk_kinds::ALL)?, &old.name);
    let Kind::Layer(Layer { key: Some(key), header, settings, .. }) =
        &config.nodes[control::find(&config, name, "crypt")?].kind
    else {
        unreachable!("it was found by its kind")
    };
    let title = format!("crypt \"{name}\"");
    if *header == Header::None {
        return Err(misuse(format!("{title} is plain: it has no header, and so no passphrases")));
    }
    // Every change needs randomness, so nobody is asked for a passphrase if there is none.
    let mut salt = [0; SALT_SIZE];
    vblk_os::process::random(&mut salt)?;
    secret::lock_heap();
    let removes = !matches!(command, Command::Add(_));
    let passphrase = match old.key_file.as_ref().or(key.file.as_ref().filter(|_| !old.ask)) {
        Some(file) => read(file)?,
        None => ask("--key-file", |prompt| prompt.ask(&format!("Passphrase for {title}")))?,
    };
    let new_file = both.and_then(|both| both.new_key_file.as_deref());
    let new = new_file.map(read).transpose()?;

    // First by itself, so that nobody types a new passphrase in vain.
    let find = |call: Call| {
        let found = find_slots(call, name, &passphrase, removes)?;
        // A clone that cannot be read must not keep a passphrase from being removed.
        let copies = removes.then(|| call("crypt.copies", json!({"node": name})).ok()).flatten();
        Ok((found, copies.unwrap_or_default()))
    };
    let ((listing, proofs), copies) =
        with_unlocked_node(path, "crypt", name, Some(&passphrase), find)?;
    let holds_it = |file: &&Path| {
        file.is_file() && read(file).is_ok_and(|held| held.bytes == passphrase.bytes)
    };
    let outdated = key.file.as_deref().filter(|_| removes).filter(holds_it);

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
        warn_of_copies(&copies);
        return print(&format!("removed a passphrase of {name}\n"));
    };

    let settings: vblk_crypt::Settings = serde_json::from_value(settings.clone())?;
    let usual = settings.pbkdf.as_deref().map(str::parse).transpose()?.unwrap_or_default();
    let mut pbkdf = listing.pbkdf(usual)?;
    if let Some(count) = both.pbkdf_force_iterations {
        pbkdf = pbkdf.with_iterations(count).map_err(|error| misuse(error.to_string()))?;
    }
    let question = format!("New passphrase for {title}");
    let new = new.map_or_else(|| ask("--new-key-file", |prompt| prompt.ask_new(&question)), Ok)?;
    check_new(&new.name, &new.bytes)?;
    if both.pbkdf_force_iterations.is_none() {
        pbkdf = pbkdf_for(&new.bytes, pbkdf);
    }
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
        secret::lock_stack();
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
    if removes {
        warn_of_copies(&copies);
    }
    print(&format!("{} a passphrase of {name}\n", if removes { "changed" } else { "added" }))
}

/// Says what the old passphrase still opens. The volume key is the same as before.
fn warn_of_copies(copies: &Value) {
    let volumes = copies["volumes"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let volumes = Vec::from_iter(volumes).join(", ").replace(char::is_control, " ");
    if !volumes.is_empty() {
        log::warn!(
            "these clones have the same volume key under headers of their own, which the old \
             passphrase may still open: {volumes}; change it there too"
        );
    }
    if let Some(count @ 1..) = copies["snapshots"].as_u64() {
        log::warn!(
            "the raw bytes of the volume's snapshots ({count}) keep their old headers, which cannot \
             be revoked; vblk opens them only by today's passphrases, but cryptsetup would open a copy"
        );
    }
    log::warn!(
        "any earlier copy of the header, as in a backup, a snapshot or a clone, still gives the \
         volume key to the old passphrase"
    );
}

/// The first slot that `passphrase` opens, or `all`: one that is removed must open none.
fn find_slots(
    call: Call,
    node: &str,
    passphrase: &Passphrase,
    all: bool,
) -> anyhow::Result<(Listing, Vec<Proof>)> {
    secret::lock_stack();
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
    let hint = hint(&passphrase.bytes);
    ensure!(!found.is_empty(), "crypt \"{node}\": {} opens no key slot{hint}", passphrase.name);
    Ok((listing, found))
}

fn read(path: &Path) -> anyhow::Result<Passphrase> {
    let (name, file) = match path.to_str() {
        // Not through the standard library's buffer, which would keep a copy.
        Some("-") => {
            ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
        }
        _ => (path.display().to_string(), File::open(path)),
    };
    let bytes = file.and_then(read_secret).with_context(|| format!("{name} cannot be read"))?;
    Ok(Passphrase { name, bytes: Arc::new(bytes) })
}

fn ask(
    option: &str,
    ask: impl FnOnce(terminal::Prompt) -> anyhow::Result<Zeroizing<Vec<u8>>>,
) -> anyhow::Result<Passphrase> {
    let (_hidden, prompt) = terminal::open().map_err(|error| anyhow!("{error:#}; use {option}"))?;
    Ok(Passphrase { name: "the passphrase".into(), bytes: Arc::new(ask(prompt)?) })
}
