//! The file as editors save it and as people mistype it.

use crate::*;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn config_saved_on_windows_means_the_same() {
    let folder = Folder::new();
    let expected = folder.load_exactly(EXAMPLE).unwrap();
    let text = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    for bytes in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), text.into()] {
        assert_eq!(folder.load_exactly(bytes).unwrap(), expected);
    }
}

#[test]
fn error_shows_the_line_a_caret_and_the_fix() {
    let folder = Folder::new();
    let error = folder.load_exactly("\u{feff}[file.a]\r\npaht = 'a.img'\r\n").unwrap_err();
    let expected = "\
vblk.toml:2: unknown key \"paht\" in [file.a]
  |
2 | paht = 'a.img'
  | ^^^^
  |
  = help: did you mean `path`?";
    assert_eq!(error.to_string(), format!("{}{expected}", folder.join("").display()));
}

#[test]
fn other_encodings_are_named() {
    let folder = Folder::new();
    says(folder.load_exactly(utf16(EXAMPLE, u16::to_le_bytes)), None, &["UTF-16", "as UTF-8"]);
    says(folder.load_exactly(b"\xff\xfea"), Some(1), &["not UTF-16"]);
    says(folder.load_exactly(b"[file.a]\npath = 'caf\xe9'"), Some(2), &["not UTF-8"]);
    says(folder.load_exactly(b"\xfe"), Some(1), &["not UTF-8"]);
    says(folder.load_exactly(EXAMPLE.replace('\n', "\r")), Some(1), &["bare CR"]);
}

#[test]
fn syntax_error_gets_a_guess_at_its_cause() {
    for (line, help) in [
        ("size = 4G", "need quotes: \"4G\""),
        ("on = [a, b]", "need quotes"),
        ("path = “x.img”", "typographic quotes"),
        ("path\u{a0}= 'x.img'", "U+00A0"),
        ("path = \"C:\\images\"", "backslash"),
        ("direct = True", "lower case"),
        ("```toml", "Markdown fence"),
        ("size =", "give the key a value"),
        ("; a comment", "starts with `#`"),
        ("[file.x]", "earlier in the file"),
    ] {
        refused(&format!("[file.x]\n{line}"), 2, &["invalid TOML", help]);
    }
}

#[test]
fn missing_or_oversized_file_is_refused() {
    let folder = Folder::new();
    let path = folder.join("vblk.toml");
    says(Config::load(&path, vblk_kinds::ALL), None, &["vblk.toml: cannot read"]);
    fs::File::create(&path).unwrap().set_len(1 << 36).unwrap();
    says(Config::load(&path, vblk_kinds::ALL), None, &["at most 8 MiB"]);
}

#[test]
fn huge_value_gets_a_short_message() {
    let huge = "é".repeat(400_000);
    refused(&format!("[disk.x]\non = '{huge}'"), 2, &["no node is named"]);
    refused(&format!("[file.x]\npath = '{huge}'"), 2, &["at most 4095 bytes"]);
    refused(&format!("x = {}", "[".repeat(200_000)), 1, &["invalid TOML"]);
}

#[test]
fn flood_of_tables_is_refused_before_it_is_parsed() {
    refused(&"[a.b.c.d.e]\n".repeat(80_000), 52_429, &["far more tables"]);
    accepted(&format!("# {}", ".".repeat(800_000)));
}

#[test]
fn config_cut_short_anywhere_gets_an_answer() {
    let folder = Folder::new();
    for end in 0..EXAMPLE.len() {
        if let Err(error) = folder.load_exactly(&EXAMPLE[..end]) {
            assert!(error.to_string().contains("vblk.toml:"), "{error}");
        }
    }
}
