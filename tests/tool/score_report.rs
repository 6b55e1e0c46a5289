//! The report on a table of scores, and the details that scoring records for it.

use std::fs;

use pergrad::data::Source;
use pergrad::report::Report;
use pergrad::{Array, ErrorKind, Result};
use serde_json::{Value, json};

use crate::common::{assert_fails, fixture, random};
use crate::pretrained::read_json;
use crate::report::{assert_reads, images, words};
use crate::score::FILES;
use crate::scratch::Scratch;

const TEXTS: [&str; 4] =
    ["The soup was cold.", "It rained, and rained.", "No <b>Café and rain", "a bad end"];

fn write_rows(scratch: &Scratch, name: &str, rows: impl IntoIterator<Item = Value>) {
    let lines: String = rows.into_iter().map(|row| format!("{row}\n")).collect();
    fs::write(scratch.path(name), lines).unwrap();
}

/// Scores into `out.csv`, and returns what its record lists.
fn score(scratch: &Scratch, arguments: &str) -> Value {
    let device = if arguments.contains("--device") { "" } else { "--device cpu" };
    let said = scratch.expect(&format!("score {arguments} {device} -o out.csv"), 0, &[]);
    assert!(!said.contains("a report will lack"), "{said}");
    listed(scratch, "out.csv")
}

fn listed(scratch: &Scratch, table: &str) -> Value {
    let record = scratch.bytes(&format!("{table}.pergrad"));
    serde_json::from_slice::<Value>(&record).unwrap()["listed"].take()
}

fn page(scratch: &Scratch, arguments: &str) -> String {
    scratch.expect(&format!("report {arguments} -o page.html"), 0, &[]);
    String::from_utf8(scratch.bytes("page.html")).unwrap()
}

/// Both ends of a query's ranking.
fn rows(listed: &Value, query: usize) -> Vec<&Value> {
    let ends = listed["lists"][query.to_string()].as_array().unwrap();
    ends.iter().flat_map(|rows| rows.as_array().unwrap()).collect()
}

fn row(listed: &Value, query: usize, index: usize) -> &Value {
    rows(listed, query).into_iter().find(|row| row["index"] == index).unwrap()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let scale = expected.iter().fold(0.0, |scale, value| value.abs().max(scale));
    let are_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-3 * scale);
    assert!(are_close && actual.len() == expected.len(), "{actual:?}, not {expected:?}");
}

#[track_caller]
fn assert_shares_add_up(row: &Value) {
    let mut shares = numbers(&row["shares"]["tokens"]);
    shares.extend(row["shares"]["rest"].as_f64());
    let (sum, size) = shares.iter().fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
    assert!((sum - row["score"].as_f64().unwrap()).abs() < 1e-3 * size, "{row}");
}

/// The letters of each text on the page, and how many of its tokens have a value.
fn passages(html: &str) -> Vec<(String, usize)> {
    let passage = |rest: &str| {
        let own = rest.split_once("</p>").unwrap().0;
        let texts = own.split('<').filter_map(|piece| Some(piece.split_once('>')?.1));
        (texts.collect(), own.matches(" title=").count())
    };
    html.split(r#"<p class="text" dir="auto""#).skip(1).map(passage).collect()
}

fn a_tokens_share_is_the_score_of_its_loss_alone(device: &str, method: &str) {
    let scratch = Scratch::with_texts("gpt2", &TEXTS[..1]);
    let ids = [5, 9, 33, 9, 61, 7];
    let counting = |counts: &dyn Fn(usize) -> bool| {
        let labels = (0..ids.len()).map(|at| if counts(at) { ids[at] } else { -100 });
        json!({ "input_ids": ids, "labels": Vec::from_iter(labels) })
    };
    let counted = [2, 4, 5];
    let alone = counted.map(|token| counting(&|at| at == token));
    write_rows(
        &scratch,
        "ids.jsonl",
        [counting(&|at| counted.contains(&at))].into_iter().chain(alone),
    );
    let flags = format!("--method {method} --device {device}");
    let listed = score(&scratch, &format!(". ids.jsonl --query texts.jsonl {flags}"));

    let shares = &row(&listed, 0, 0)["shares"]["tokens"];
    let scores = [1, 2, 3].map(|index| row(&listed, 0, index)["score"].as_f64().unwrap());
    assert_close(&counted.map(|token| shares[token].as_f64().unwrap()), &scores);
    assert!([0, 1, 3].iter().all(|&token| shares[token].is_null()), "{shares}");
    rows(&listed, 0).into_iter().for_each(assert_shares_add_up);
}

/// Each token of the text is its only use of a row of the embeddings.
fn a_classifiers_shares_go_by_position(device: &str) {
    let scratch = Scratch::with_texts("bert", &[]);
    let ids = [[2, 20, 21, 22, 3], [2, 22, 30, 20, 3]];
    let example = |at: usize| json!({ "input_ids": ids[at], "label": at });
    write_rows(&scratch, "ids.jsonl", [example(0), example(1)]);
    let job = ". ids.jsonl --params *word_embeddings* --params classifier.*";
    scratch.expect(&format!("extract {job} --what grads --device cpu -o grads"), 0, &[]);
    let gradients = scratch.load("grads");
    let products = |name: &str| {
        let both = gradients[&format!("grad/{name}")].to_vec::<f64>();
        let (first, second) = both.split_at(both.len() / 2);
        Vec::from_iter(first.iter().zip(second).map(|(a, b)| a * b))
    };
    let table = products("bert.embeddings.word_embeddings.weight");
    let by_row: Vec<f64> = table.chunks(table.len() / 81).map(|row| row.iter().sum()).collect();
    let head = ["classifier.weight", "classifier.bias"].map(products).concat();

    let listed =
        score(&scratch, &format!("{job} --query ids.jsonl --method dot --device {device}"));
    let shares = &row(&listed, 0, 1)["shares"];
    assert_close(&numbers(&shares["tokens"]), &ids[1].map(|id| by_row[id]));
    assert_close(&[shares["rest"].as_f64().unwrap()], &[head.iter().sum()]);
}

#[test]
fn shares_match_independent_scores() {
    a_tokens_share_is_the_score_of_its_loss_alone("cpu", "dot");
    a_tokens_share_is_the_score_of_its_loss_alone("cpu", "ekfac");
    a_classifiers_shares_go_by_position("cpu");
}

#[test]
#[ignore = "needs a GPU or the simulator: run scripts/test"]
fn shares_match_independent_scores_on_cuda() {
    a_tokens_share_is_the_score_of_its_loss_alone("cuda", "dot");
    a_classifiers_shares_go_by_position("cuda");
}

const CHAT: &str = "texts/chat";

fn with_chat_model() -> Scratch {
    let scratch = Scratch::with_texts(CHAT, &[]);
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}\
                    {% if add_generation_prompt %}assistant: {% endif %}";
    fs::write(scratch.path("chat_template.jinja"), template).unwrap();
    let mut tokenizer = read_json(&scratch.path("tokenizer.json"));
    tokenizer["decoder"] =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    fs::write(scratch.path("tokenizer.json"), tokenizer.to_string()).unwrap();
    scratch
}

#[test]
fn every_kind_of_text_keeps_its_letters_and_its_shares_add_up() {
    let turn = |role, content| json!({ "role": role, "content": content });
    let chat = |at: usize| json!({ "messages": [turn("user", TEXTS[at]), turn("assistant", "a")] });
    let pair = |at: usize| json!({ "text": TEXTS[at], "text_pair": "THE ✓ Café", "label": at });
    let completion = |at: usize| json!({ "prompt": TEXTS[at], "completion": " and end" });
    let tagged = |at: usize| json!({ "tokens": ["The", "cat", "rained"], "ner_tags": [at, 1, 0] });
    // A text that the page must have, with how many of its tokens count. `</s>` follows an answer.
    let cases: [(_, &dyn Fn(usize) -> Value, _, _); 4] = [
        (CHAT, &chat, "cosine", ("a&lt;/s&gt;", 2)),
        ("bert", &pair, "ekfac", ("THE ✓ Café [SEP]", 7)),
        ("llama", &completion, "dot", ("The soup was cold. and end", 3)),
        ("bert_tokens", &tagged, "dot", ("", 3)),
    ];
    for (model, example, method, (text, tokens)) in cases {
        let scratch =
            if model == CHAT { with_chat_model() } else { Scratch::with_texts(model, &[]) };
        write_rows(&scratch, "rows.jsonl", (0..2).map(example));
        let listed = score(&scratch, &format!(". rows.jsonl --query rows.jsonl --method {method}"));
        (0..2).flat_map(|query| rows(&listed, query)).for_each(assert_shares_add_up);

        let html = page(&scratch, "out.csv --data rows.jsonl --query rows.jsonl");
        let passages = passages(&html);
        let is_it = |(own, count): &(String, usize)| own.trim().ends_with(text) && *count == tokens;
        assert!(passages.iter().any(is_it), "{model}: {passages:?}");
        assert_reads(&html, &["add up to the score"]);
    }
}

#[test]
fn a_long_chat_shows_the_turns_that_weigh_most() {
    let scratch = with_chat_model();
    let turn = |role, content| json!({ "role": role, "content": content });
    let mut messages = vec![turn("user", "a"); 11];
    messages.extend([turn("assistant", "end"), turn("user", "a"), turn("assistant", "")]);
    write_rows(&scratch, "rows.jsonl", [json!({ "messages": messages })]);
    score(&scratch, ". rows.jsonl --suspects");
    let html = page(&scratch, "out.csv --data rows.jsonl");
    assert_reads(&html, &["6 earlier turns", "assistant (empty)", "loss per token."]);
    assert!(passages(&html)[5].0.contains("end") && !html.contains("classifier"), "{html}");
}

#[test]
fn a_texts_tokens_have_their_losses_and_stay_text() {
    let scratch = Scratch::with_texts("gpt2", &[]);
    let id = |at: usize| format!("=\"><script>{at}");
    write_rows(
        &scratch,
        "rows.jsonl",
        (0..4).map(|at| json!({ "text": TEXTS[at], "key": id(at) })),
    );
    scratch.expect("extract . rows.jsonl --what norms --device cpu -o norms", 0, &[]);
    let extracted = scratch.load("norms");
    let listed = score(&scratch, ". rows.jsonl --suspects --id key --memory 1GiB");
    let losses =
        [0, 1, 2, 3].map(|at| numbers(&listed["examples"][at.to_string()]["token_losses"]));
    let sums = losses.each_ref().map(|each| each.iter().sum());
    assert_close(&sums, &extracted["loss"].to_vec());
    assert_eq!(extracted["tokens"].to_vec::<i64>(), losses.map(|each| each.len() as i64));

    let html = page(&scratch, "out.csv --data rows.jsonl");
    let escaped = "No &lt;b&gt;Café and rain";
    assert!(passages(&html).iter().any(|(text, tokens)| text == escaped && *tokens > 3), "{html}");
    assert!(!html.contains("<script") && !html.contains("href"), "{html}");
    assert_reads(&html, &["Suspect examples", "#2 =&quot;&gt;&lt;script&gt;2 score"]);
    // The record has the texts' tokens, which a page shows only if it is given the data.
    let bare = page(&scratch, "out.csv");
    assert!(!words(&bare).contains("soup") && !bare.contains("&#39;="), "{bare}");
}

/// For the `mlp` case. The first example comes once with each label.
fn write_table(scratch: &Scratch, name: &str, examples: usize) {
    let x = random(&[examples, 12], 0).to_vec::<f32>();
    let mut text = "key,a,b,c,d,e,f,g,h,i,j,k,l,kind\n".to_owned();
    for at in 0..examples {
        let features = x[12 * if at < 4 { 0 } else { at }..][..12].iter().map(f32::to_string);
        let kind = ["ant", "bee", "cat", "dog"][at % 4];
        text += &format!("r{at},{},{kind}\n", Vec::from_iter(features).join(","));
    }
    fs::write(scratch.path(name), text).unwrap();
}

const TABLE: &str =
    "model.onnx table.csv --loss cross-entropy --id key --target kind --classes ant,bee,cat,dog";

fn predictions_follow_from_the_losses(device: &str) {
    let scratch = Scratch::with_case("mlp");
    write_table(&scratch, "table.csv", 20);
    scratch.expect(&format!("extract {TABLE} --what norms --device cpu -o norms"), 0, &[]);
    let losses = scratch.load("norms")["loss"].to_vec::<f64>();
    let likeliest = (0..4).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();

    let listed = score(&scratch, &format!("{TABLE} --self --projection-dim 8 --device {device}"));
    for (at, loss) in losses.iter().enumerate() {
        let reading = &listed["examples"][at.to_string()];
        let given = &reading["prediction"]["class"]["given"];
        let actual = [&reading["loss"], &given["probability"]].map(|it| it.as_f64().unwrap());
        assert_close(&actual, &[*loss, (-loss).exp()]);
        assert_eq!(given["index"], at % 4);
        assert!(at >= 4 || reading["prediction"]["class"]["likeliest"]["index"] == likeliest);
    }
    let name = ["ant", "bee", "cat", "dog"][likeliest];
    let agreed = format!("r{likeliest} {name} {name} {:.0}%", 100.0 * (-losses[likeliest]).exp());
    // The flags for reading the table come from the record.
    let html = page(&scratch, "out.csv --data table.csv");
    assert_reads(
        &html,
        &[&agreed, "id label predicted loss a b c", "All of the table’s 20 examples"],
    );
}

#[test]
fn predictions_are_right() {
    predictions_follow_from_the_losses("cpu");

    let scratch = Scratch::with_case("linear_regression");
    let listed = score(&scratch, "model.onnx data.safetensors --loss mse --self --method dot");
    let targets = scratch.load("data.safetensors")["target"].to_vec::<f64>();
    let predicted =
        |at: usize| numbers(&listed["examples"][at.to_string()]["prediction"]["values"]);
    let errors: Vec<_> = (0..8).map(|at| (predicted(at)[0] - targets[at]).powi(2)).collect();
    assert_close(&errors, &scratch.load("expected.safetensors")["loss"].to_vec());
}

#[test]
#[ignore = "needs a GPU or the simulator: run scripts/test"]
fn predictions_are_right_on_cuda() {
    predictions_follow_from_the_losses("cuda");
}

#[test]
fn only_the_data_that_was_scored_is_shown() {
    let scratch = Scratch::with_case("mlp");
    write_table(&scratch, "table.csv", 9);
    write_table(&scratch, "other.csv", 8);
    let [inputs, labels] = [random(&[2, 12], 1), [3i64, 1].into()];
    scratch.save("queries", [("x", &inputs)]);
    scratch.save("labels", [("kind", &labels)]);
    score(&scratch, &format!("{TABLE} --query queries --query-labels labels --method dot"));
    let html = page(&scratch, "out.csv --data table.csv --query queries");
    assert_reads(&html, &["Positive is helpful", "dot product", "the query dog", "the query bee"]);

    let refusals = [
        ("--data other.csv", "other.csv is not the data that out.csv came from"),
        ("--data other.csv --same-rows --target kind", "has 8 examples"),
        ("--query table.csv", "--query-labels \"labels\""),
        ("--show 2-5", "none of the queries in --show"),
    ];
    for (flags, phrase) in refusals {
        scratch.expect(&format!("report out.csv {flags} -o page.html"), 1, &[phrase]);
    }
    scratch.expect("report out.csv -o out.csv.pergrad", 1, &["one of the inputs"]);
    scratch.expect("report out.csv --show 5-2 -o page.html", 2, &["a range such as"]);
    scratch.expect(
        "report table.csv -o page.html",
        1,
        &["no column named `index`", "pergrad score"],
    );

    // With no record, the ids are what tells the data from other data.
    fs::copy(scratch.path("out.csv"), scratch.path("copy.csv")).unwrap();
    let flags = "copy.csv --id key --target kind --data";
    assert_reads(&page(&scratch, &format!("{flags} table.csv")), &["has no record", "r1 bee"]);
    let renamed = fs::read_to_string(scratch.path("table.csv")).unwrap().replace("r1,", "s1,");
    fs::write(scratch.path("other.csv"), renamed).unwrap();
    scratch.expect(&format!("report {flags} other.csv -o page.html"), 1, &["`s1` here, and `r1`"]);
}

#[test]
fn details_survive_a_merge_and_can_be_left_out() {
    let scratch = Scratch::with_texts("gpt2", &TEXTS);
    let job = ". texts.jsonl --query texts.jsonl --method dot --top 2";
    let whole = score(&scratch, job);
    for shard in 0..2 {
        let line = format!("score {job} --device cpu --shard {shard}/2 -o {shard}.csv");
        scratch.expect(&line, 0, &[]);
    }
    scratch.expect("merge 1.csv 0.csv -o merged.csv", 0, &[]);
    let merged = listed(&scratch, "merged.csv");
    assert_eq!([&merged["examples"], &merged["queries"]], [&whole["examples"], &whole["queries"]]);
    let shares = |listed: &Value| {
        let rows = (0..4).flat_map(|query| rows(listed, query));
        Vec::from_iter(rows.flat_map(|row| numbers(&row["shares"]["tokens"])))
    };
    assert_close(&shares(&merged), &shares(&whole));

    let first = score(&scratch, &format!("{job} --explain 1"));
    assert_eq!(first["lists"].as_object().unwrap().len(), 1);
    let html = page(&scratch, "out.csv --data texts.jsonl");
    assert_reads(&html, &["are split into tokens’ shares", "--explain N"]);
    score(&scratch, &format!("{job} --explain 0"));
    assert!(!String::from_utf8(scratch.bytes("out.csv.pergrad")).unwrap().contains("rain"));
}

#[test]
#[cfg(unix)]
fn the_record_is_as_private_as_its_table() {
    use std::os::unix::fs::PermissionsExt;

    let scratch = Scratch::with_examples(3);
    fs::write(scratch.path("out.csv"), "").unwrap();
    fs::set_permissions(scratch.path("out.csv"), fs::Permissions::from_mode(0o600)).unwrap();
    score(&scratch, &format!("{FILES} --self --method dot"));
    let mode = fs::metadata(scratch.path("out.csv.pergrad")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

/// The fixture is from `pergrad score` on the tiny GPT-2, with its texts as the data and the queries.
#[test]
fn a_record_of_format_1_goes_with_its_table_however_that_was_saved_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (table, record) = (folder.path().join("t.csv"), folder.path().join("t.csv.pergrad"));
    fs::copy(fixture("scores/v1.csv.pergrad"), &record).unwrap();
    let texts = Source::new(fixture("scores/texts.jsonl"));
    let report = Report::new(&table).data(texts.clone()).query(texts);
    let html = |text: &str| {
        fs::write(&table, text).unwrap();
        report.html()
    };
    let queries = |html: &str| html[html.find("<h2>Query").unwrap()..].to_owned();
    let text = fs::read_to_string(fixture("scores/v1.csv")).unwrap();
    let clean = html(&text)?;
    assert_reads(&clean, &["method dot", "Query 1 second", "add up to the score"]);

    let (header, rows) = text.split_once('\n').unwrap();
    let reversed = Vec::from_iter(rows.lines().rev()).join("\r\n");
    let german = format!("\u{feff}{header}\r\n{reversed}").replace(',', ";").replace('.', ",");
    let saved_again = html(&german)?;
    assert_eq!(queries(&saved_again), queries(&clean));
    assert_reads(&saved_again, &["changed after scoring"]);

    let last = Vec::from_iter(rows.lines().filter(|row| row.starts_with("2,"))).join("\n");
    let filtered = html(&format!("{header}\n{last}"))?;
    assert!(queries(&clean).ends_with(&queries(&filtered)));

    let other = html("query,rank,index,score\n0,1,0,1e9\n")?;
    assert_reads(&other, &["not that of these scores", "The soup was cold."]);
    assert!(!other.contains("add up"));

    fs::write(&record, r#"{"version":2}"#).unwrap();
    assert_fails(report.html(), ErrorKind::Format, &["format 2", "upgrade"]);
    fs::remove_file(&record).unwrap();
    for (text, phrases) in [
        ("index,score\n1.5,2\n", ["line 2", "expected an index"]),
        ("index;score\n1.000;2\n", ["line 2", "`1.000`"]),
        ("index,score\n1.2e+01,2\n1.23E+05,1\n", ["line 3", "plain digits"]),
        ("index,score\n1,2\n2,nan\n", ["line 3", "a finite number"]),
        ("rank,index,score\n1,1,2\n", ["no column", "`query`"]),
        ("query,rank,index,score\n0,-1,1,2\n", ["line 2", "the sign of its rank"]),
    ] {
        assert_fails(html(text), ErrorKind::Format, &phrases);
    }
    assert_fails(html("index,score\n1,2\n"), ErrorKind::InvalidArgument, &["has no queries"]);
    assert_fails(html("query,index,score\n0,7,2\n"), ErrorKind::Shape, &["at least 8"]);
    Ok(())
}

#[test]
fn a_page_of_images_stays_small_and_says_what_it_leaves_out() -> Result<()> {
    let scratch = Scratch::with_case("mlp");
    // Each image has the level of its index, but for a black and a white pixel.
    let pixel = |at: usize| [0, 255].get(at % 16).copied().unwrap_or((at / 16) as u8);
    let pixels = Array::new(&[200, 4, 4], &Vec::from_iter((0..200 * 16).map(pixel)))?;
    scratch.save("images", [("x", &pixels), ("label", &Array::from([7i64; 200]))]);
    let mut text = "query,rank,index,score\n".to_owned();
    for query in 0..100 {
        for rank in (1..=60).chain(-60..0) {
            text += &format!("{query},{rank},{},{}\n", 100 + rank, 1.0 / f64::from(rank));
        }
    }
    fs::write(scratch.path("out.csv"), text).unwrap();
    let data = Source::new(scratch.path("images"));
    let report = Report::new(scratch.path("out.csv")).data(data.clone()).query(data);

    let html = report.html()?;
    assert_reads(&html, &["24 of the table’s 100 queries", "10 examples at each end, of the 60"]);
    assert_eq!(html.matches("<img").count(), 24 * 21);
    let html = report.clone().top(1000).html()?;
    assert_reads(&html, &["8 of the table’s 100 queries"]);
    assert!(html.len() < 500_000, "{}", html.len());

    let html = report.top(2).show([42, 500]).html()?;
    let levels: Vec<_> = images(&html).iter().map(|image| image.as_bytes()[5]).collect();
    assert_eq!(levels, [42, 101, 102, 99, 98]);
    assert_reads(
        &html,
        &["Query 42 label 7 Most helpful +1.00 label 7 #101", "harmful −1.00", "1 had no rows"],
    );
    Ok(())
}
