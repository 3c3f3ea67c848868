//! Programs that read and write TOML, Markdown and XML with real crates.

use std::collections::BTreeMap;

use fastrand::Rng;
use pulldown_cmark::{Event, Options, Parser, html};
use toml_edit::{Array, DocumentMut, value};

use super::programs::word;

fn sentence(random: &mut Rng) -> String {
    let words: Vec<_> = (0..random.usize(3..16)).map(|_| word(random)).collect();
    words.join(" ")
}

fn manifest(random: &mut Rng) -> String {
    let mut text = format!("[package]\nname = \"{}\"\nversion = \"0.1.0\"\n\n[dependencies]\n", word(random));
    for index in 0..random.usize(5..60) {
        let [name, feature] = [word(random), word(random)];
        text += &format!("# {}\n", sentence(random));
        text += &format!("{name}-{index} = {{ version = \"1.{index}\", features = [\"{feature}\"] }}\n");
    }
    text
}

/// Loads a workspace's manifests, edits and sorts their dependencies, and prints them again.
pub fn manifests() -> u64 {
    let mut random = Rng::with_seed(20);
    let mut texts: Vec<_> = (0..400).map(|_| manifest(&mut random)).collect();
    for round in 0..6 {
        let mut documents: Vec<DocumentMut> = texts.iter().map(|text| text.parse().unwrap()).collect();
        for document in &mut documents {
            document["package"]["version"] = value(format!("0.{round}.0"));
            document["package"]["keywords"] = value(Array::from_iter((0..4).map(|_| word(&mut random))));
            let dependencies = document["dependencies"].as_table_mut().unwrap();
            for (_, dependency) in dependencies.iter_mut() {
                dependency["optional"] = value(random.bool());
            }
            dependencies.sort_values();
        }
        texts = documents.iter().map(DocumentMut::to_string).collect();
    }
    texts.iter().map(|text| text.len() as u64).sum()
}

fn page(random: &mut Rng) -> String {
    let mut text = String::new();
    for _ in 0..random.usize(2..40) {
        let [title, link, name] = [word(random), word(random), word(random)];
        let line = sentence(random);
        text += &match random.u8(..4) {
            0 => format!("## {title}\n\n{line} *{name}* and [{link}](/{link} \"{title}\").\n\n"),
            1 => format!("- {line}\n  - `{name}` &amp; **{title}**\n- [{link}]\n\n[{link}]: /{name}\n\n"),
            2 => format!("| {title} | {name} |\n|---|--:|\n| {line} | {link} |\n\n"),
            _ => format!("> {line}\n\n```rust\nlet {name} = {link}();\n```\n\n"),
        };
    }
    text
}

/// Builds a site several times: it parses each page, rewrites its text, and keeps the HTML.
pub fn markdown() -> u64 {
    let mut random = Rng::with_seed(21);
    let pages: Vec<_> = (0..1500).map(|_| page(&mut random)).collect();
    let render = |page: &String| {
        let rewrite = |event| match event {
            Event::Text(text) => Event::Text(text.replace("qu", "Qu").into()),
            other => other,
        };
        let events: Vec<_> = Parser::new_ext(page, Options::ENABLE_TABLES).map(rewrite).collect();
        let mut output = String::new();
        html::push_html(&mut output, events.into_iter());
        output
    };
    let mut checksum = 0;
    for _ in 0..5 {
        let site: Vec<_> = pages.iter().map(render).collect();
        checksum += site.iter().map(|page| page.len() as u64).sum::<u64>();
    }
    checksum
}

fn feed(random: &mut Rng) -> String {
    let mut text = String::from("<feed xmlns=\"urn:feed\">");
    for id in 0..1 << random.u8(3..12) {
        text += &format!("<entry id=\"{id}\" author=\"{}\">", word(random));
        text += &format!("<title>{} &amp; {}</title>", word(random), word(random));
        text += &format!("<summary>{}</summary></entry>", sentence(random));
    }
    text + "</feed>"
}

/// Polls feeds of 8 to 2,048 entries, and keeps each author's latest entry.
pub fn feeds() -> u64 {
    let mut random = Rng::with_seed(22);
    let feeds: Vec<_> = (0..60).map(|_| feed(&mut random)).collect();
    let mut latest = BTreeMap::new();
    for _ in 0..400 {
        let document = roxmltree::Document::parse(&feeds[random.usize(..feeds.len())]).unwrap();
        for entry in document.descendants().filter(|node| node.has_tag_name("entry")) {
            let fields: Vec<_> =
                entry.children().filter_map(|field| field.text()).map(str::to_owned).collect();
            latest.insert(entry.attribute("author").unwrap().to_owned(), fields);
        }
    }
    latest.values().flatten().map(|field| field.len() as u64).sum()
}
