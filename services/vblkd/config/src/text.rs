//! From a file to TOML with spans: a bounded read, the text's encoding, and syntax errors.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::de::DeTable;
use toml_parser::lexer::TokenKind::{Dot, LeftCurlyBracket, LeftSquareBracket};

use crate::error::{Error, Fault};
use crate::load::MAX_NODES;

const MAX_BYTES: u64 = 8 << 20;
/// A dot, a brace or a bracket can open a table, which costs the parser a KiB, so a file full of
/// them would take gigabytes. A node needs two, or two for each key if it is written in dotted keys.
const MAX_TABLES: usize = 16 * MAX_NODES;

/// The content of one of a config's files.
#[derive(Debug)]
pub(crate) struct Text {
    /// As messages name it.
    pub path: PathBuf,
    pub text: String,
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::whole_file(path, format!("cannot read the config: {error}"))
}

pub(crate) fn read(path: &Path) -> Result<Text, Error> {
    let refuse = |message: &str| Error::whole_file(path, message);
    // Room for a usual fragment, which then takes one read.
    let mut bytes = Vec::with_capacity(1024);
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(path, &error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse("a config is at most 8 MiB, and this is larger; is it a disk image?"));
    }
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(refuse(
            "the file has NUL bytes, so it is binary, UTF-32 or UTF-16 without a byte-order mark; \
             save the config as UTF-8",
        ));
    }
    let file = Text { path: path.to_owned(), text: text.into_owned() };
    // Guessing a code page could turn a path into another file's.
    if is_damaged {
        let at = file.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        let fault = Fault::new(&(at..at + 1), format!("this is not {}", encoding.name()));
        return Err(fault.help("save the config as UTF-8").render(&file));
    }
    Ok(file)
}

pub(crate) fn parse(text: &str) -> Result<DeTable<'_>, Fault> {
    let mut openers = (toml_parser::Source::new(text).lex())
        .filter(|token| matches!(token.kind(), Dot | LeftCurlyBracket | LeftSquareBracket));
    if let Some(span) = openers.nth(MAX_TABLES).map(|token| token.span()) {
        let message =
            format!("the config has far more tables than its limit of {MAX_NODES} nodes needs");
        return Err(Fault::new(&(span.start()..span.end()), message));
    }
    let error = match DeTable::parse(text) {
        Ok(table) => return Ok(table.into_inner()),
        Err(error) => error,
    };
    let span = error.span().unwrap_or(0..0);
    let before = text.bytes().take(span.start).filter(|&b| b == b'\n').count();
    let line = text.split('\n').nth(before).unwrap_or_default();
    let fault = Fault::new(&span, format!("invalid TOML: {}", error.message()));
    Err(match syntax_help(error.message(), line) {
        Some(help) => fault.help(help),
        None => fault,
    })
}

/// The parser says what it expected; this guesses what the writer did.
fn syntax_help(message: &str, line: &str) -> Option<String> {
    let code = line.split('#').next()?.trim_ascii();
    let invisible = |c: &char| !c.is_ascii() && c.escape_debug().len() > 1 || *c == '\u{1a}';
    let value = code.split_once('=').map_or("", |(_, value)| value.trim());
    Some(if message.contains("duplicate key") {
        "it is set earlier in the file; remove or rename one of the two".into()
    } else if line.trim_end().contains('\r') {
        "lines end in a bare CR; save the config with LF or CRLF line ends".into()
    } else if code.contains(['“', '”', '„', '‘', '’']) {
        "replace the typographic quotes with plain ones (\")".into()
    } else if let Some(c) = code.chars().find(invisible) {
        format!("the line has the invisible character U+{:04X}; retype it", u32::from(c))
    } else if code.starts_with([';', '/']) {
        "a comment starts with `#`".into()
    } else if code.starts_with("```") {
        "remove this line: it is a Markdown fence".into()
    } else if code.ends_with('=') {
        "give the key a value, or remove the line".into()
    } else if value.contains('\\') {
        "a backslash starts an escape; separate folders with `/`".into()
    } else if ["true", "false", "yes", "no"].contains(&&*value.to_lowercase()) {
        "write true or false, in lower case".into()
    } else if value.is_empty() || value.contains(['"', '\'']) || value.len() > 100 {
        return None;
    } else if value.starts_with(['[', '{']) {
        "names and sizes need quotes, as in [\"a\", \"b\"] and { web = \"2G\" }".into()
    } else {
        format!("text and sizes need quotes: {value:?}")
    })
}
