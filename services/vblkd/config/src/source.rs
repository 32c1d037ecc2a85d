//! From a file to TOML with spans: a bounded read, the text's encoding, and syntax errors.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::de::DeTable;
use toml_parser::lexer::TokenKind;

use crate::error::{Error, Fault};

const MAX_BYTES: u64 = 1 << 20;
/// A dot or a brace can open a table, which costs the parser a KiB: 1 MiB of them would take half
/// a GiB. This is about twice what the largest graph needs, even written in dotted keys alone.
const MAX_TABLES: usize = 1 << 15;

pub(crate) fn read(path: &Path) -> Result<String, Error> {
    let refuse = |message: &str| Error::whole_file(path, message);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|e| refuse(&format!("cannot read the config: {e}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse("a config is at most 1 MiB, and this is larger; is it a disk image?"));
    }
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(refuse(
            "the file has NUL bytes, so it is binary, UTF-32 or UTF-16 without a byte-order mark; \
             save the config as UTF-8",
        ));
    }
    // Guessing a code page could turn a path into another file's.
    if is_damaged {
        let at = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        let fault = Fault::new(&(at..at + 1), format!("this is not {}", encoding.name()));
        return Err(fault.help("save the config as UTF-8").render(path, &text));
    }
    Ok(text.into_owned())
}

pub(crate) fn parse(text: &str) -> Result<DeTable<'_>, Fault> {
    let mut openers = (toml_parser::Source::new(text).lex())
        .filter(|token| matches!(token.kind(), TokenKind::Dot | TokenKind::LeftCurlyBracket));
    if let Some(span) = openers.nth(MAX_TABLES).map(|token| token.span()) {
        let message = "the config has far more tables than its limit of 1024 nodes needs";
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
