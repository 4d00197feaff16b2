//! The optimizers against PyTorch, through shards in a real store, and the readers of files.

use std::collections::BTreeMap;

use covey_shared::encoding::Scale;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_store::{Blob, Location, Notes, Proposal};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;

use super::file;
use super::*;

/// From tests/tables/reference.py.
#[derive(Deserialize)]
struct Reference {
    start: Vec<Vec<f32>>,
    imported: Vec<Vec<f32>>,
    keys: Vec<Vec<u64>>,
    updates: Vec<Vec<Vec<f64>>>,
    results: BTreeMap<String, Vec<Vec<[f32; 2]>>>,
}

/// Makes a version, and gives its rows and how many shards it wrote.
async fn commit(store: &Store, task: &Task, edit: Edit<'_>) -> (BTreeMap<u64, Vec<f32>>, usize) {
    let (setup, head) = (store.setup("t").await.unwrap().unwrap(), store.head("t").await.unwrap());
    let mut tables = Tables::open(store, "t", &head).await.unwrap();
    let record = tables.edit(0, ("items", &task.tables["items"]), edit).await.unwrap().unwrap();
    store.import(&setup, &head, tables.finish(), &Notes::default()).await.unwrap().unwrap();

    let tables = Tables::rows_of(store, "t", &store.head("t").await.unwrap()).await.unwrap();
    let (table, mut blobs) = (&tables.manifest.0[0], Vec::new());
    for shard in &table.shards {
        blobs.push(tables.blob(shard.digest).await.unwrap());
    }
    let text = file::write(table, &blobs, Format::Text).unwrap();
    (file::read(&text, ("items", 2), Reading::default()).unwrap(), record.written)
}

#[tokio::test(flavor = "multi_thread")]
async fn each_optimizer_steps_as_its_reference_does() {
    let reference: Reference =
        serde_json::from_str(include_str!("../../../../tests/tables/optimizers.json")).unwrap();
    assert_eq!(reference.results.len(), 6);
    for (settings, results) in &reference.results {
        let text = format!("name = 't'\nmodel = 'm'\n[tables.items]\nshard_rows = 2\n{settings}");
        let (task, folder) = (Task::from_toml(&text).unwrap(), tempfile::tempdir().unwrap());
        let store = Store::open(&Location::folder(folder.path())).await.unwrap();
        let bare = Proposal::bare(&task, Shape::flat(0), Blob::new(""), Scale::FIRST);
        store.create(&bare.with_tables([2].into_iter())).await.unwrap();
        // Row 5 is new to the later import, and row 1 has slots by then.
        commit(&store, &task, Edit::Set(&(0..5).zip(reference.start.clone()).collect())).await;

        for (step, expected) in results.iter().enumerate() {
            if step == 2 {
                let imported = [1, 5].into_iter().zip(reference.imported.clone()).collect();
                commit(&store, &task, Edit::Set(&imported)).await;
            }
            let mut sums = BTreeMap::new();
            for (&key, update) in reference.keys[step].iter().zip(&reference.updates[step]) {
                let sum = sums.entry(key).or_insert(vec![0.0; 2]);
                sum.iter_mut().zip(update).for_each(|(sum, value)| *sum += 4.0 * value);
            }
            let (rows, written) = commit(&store, &task, Edit::Step(&sums, 0.25)).await;
            assert_eq!(rows.len(), if step < 2 { 5 } else { 6 });
            for (row, expected) in rows.values().zip(expected) {
                let is_near = row.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-6);
                assert!(is_near, "{settings}, step {step}: {row:?} and {expected:?}");
            }
            if step == 3 {
                let coasts = settings.contains("'momentum'") || settings.contains("'adam'");
                assert_eq!(written, if coasts { 3 } else { 1 }, "{settings}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_table_refuses_an_import_and_lets_a_round_go_on() {
    let task = Task::from_toml("name = 't'\nmodel = 'm'\n[tables.items]\nshard_rows = 1").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&Location::folder(folder.path())).await.unwrap();
    let bare = Proposal::bare(&task, Shape::flat(0), Blob::new(""), Scale::FIRST);
    store.create(&bare.with_tables([2].into_iter())).await.unwrap();
    commit(&store, &task, Edit::Set(&[(u64::MAX, vec![1.0, 2.0])].into())).await;
    let mut tables = Tables::open(&store, "t", &store.head("t").await.unwrap()).await.unwrap();
    let (items, keys) = (("items", &task.tables["items"]), (0..100_004).chain([u64::MAX]));

    let rows = keys.clone().map(|key| (key, vec![0.5; 2])).collect();
    let refusal = tables.edit(0, items, Edit::Set(&rows)).await.unwrap().unwrap_err();
    assert!(refusal.contains("100005 rows"), "{refusal}");
    let sums = keys.map(|key| (key, vec![0.5; 2])).collect();
    let record = tables.edit(0, items, Edit::Step(&sums, 1.0)).await.unwrap().unwrap();
    assert_eq!((record.rows, record.unstored), (100_000, Some(5)));
    let known = &tables.made.last().unwrap().bytes;
    assert_eq!(covey_shared::weights::from_bytes(&known[size_of::<u64>()..]), [1.5, 2.5]);
}

fn read(text: &str, dim: usize) -> anyhow::Result<Vec<(u64, Vec<f32>)>> {
    file::read(text.as_bytes(), ("items", dim), Reading::default()).map(Vec::from_iter)
}

fn words(format: Option<Format>) -> Reading<'static> {
    Reading { format, words: true, encoding: None }
}

#[test]
fn text_is_read_as_people_write_it() {
    for text in [
        "7:0.5 -2\n18446744073709551615:0.001 4\n",
        "\u{feff}7: 0.5, -2\r\n\r\n-1: 1e-3, +4.0",
        "# rows\n7\t0.5\t-2\t\n-1\t.001\t4\t\n",
        "My vectors\n\nid,v0,v1\n7,0.5,-2\n,,\n-1,0.001,4\n",
        ",0,1\n7,0.5,-2\n-1,0.001,4\n",
        "key;0;1\n7;0,5;−2\n-1;0,001;4\n",
        "-1|0.001|4\r7|0.5|-2\r",
        "\"7\",\"[0.5, -2]\"\n-1=[0.001 4]",
        "2 2\n7 0.5 -2 \n-1 0.001 4 \n",
    ] {
        assert_eq!(
            read(text, 2).unwrap(),
            [(7, vec![0.5, -2.0]), (u64::MAX, vec![0.001, 4.0])],
            "{text:?}"
        );
    }
    // The published test vectors of FNV-1a.
    let rows =
        file::read("2 1\na 1\nfoobar 2\n".as_bytes(), ("items", 1), words(Some(Format::Word2vec)));
    assert!(rows.unwrap().into_keys().eq([0x8594_4171_f739_67e8, 0xaf63_dc4c_8601_ec8c]));
}

#[test]
fn a_word_is_hashed_without_what_ends_or_quotes_it() {
    for (text, listed) in [
        ("cat 0.5 -2\n, 1 2\n\" 1 2\na:b 1 2", &["cat", ",", "\"", "a:b"][..]),
        ("cat:0.5 -2\nhttp://a:1 2", &["cat", "http://a"]),
        ("cat: 0.5, -2\ndog: 1, 2", &["cat", "dog"]),
        ("cat,0.5,-2\n\"a, b\",1,2", &["cat", "a, b"]),
        ("cat,0.5,-2\nnew york,1,2\n rye , 1, 2", &["cat", "new york", "rye"]),
        ("cat,0.5,-2,\nnew york,1,2,", &["cat", "new york"]),
        ("cat,0.5,-2\nroute 66,1,2", &["cat", "route 66"]),
        ("cat\t0.5\t-2\nnew york\t1\t2\n\"\t1\t2", &["cat", "new york", "\""]),
        ("cat 0,5 -2,0", &["cat"]),
        ("cat\t0,5 -2,0", &["cat"]),
        ("cat;0,5;-2\ndog;1;2", &["cat", "dog"]),
        ("\"cat\" 0.5 -2\n\"new york\" 1 2", &["cat", "new york"]),
        ("\"cat\",\"[0.5, -2]\"", &["cat"]),
    ] {
        let rows = file::read(text.as_bytes(), ("items", 2), words(None)).unwrap();
        assert_eq!(rows[&word_key("cat")], [0.5, -2.0], "{text:?}");
        assert!(listed.iter().all(|word| rows.contains_key(&word_key(word))), "{text:?}");
    }
}

fn read_words(bytes: &[u8], format: Option<Format>) -> Result<BTreeMap<u64, Vec<f32>>, String> {
    file::read(bytes, ("items", 3), words(format)).map_err(|error| error.to_string())
}

#[test]
fn a_heading_is_no_word() {
    let rows = [("tea", vec![0.5, -1.0, 2.0]), ("rye", vec![0.25, 3.0, -4.0])];
    let expected = Ok(rows.map(|(word, row)| (word_key(word), row)).into());
    let body = "tea,0.5,-1,2\n,,,\nrye,0.25,3,-4\n";
    for heading in [
        "",
        ",0,1,2",
        ",1,2,3",
        "0,1,2",
        "word,x,y,z",
        "Word,0,1,2",
        "token,1,2,3",
        "\"\",\"V1\",\"V2\",\"V3\"",
        "My vectors,,,\n\nword,dim_0,dim_1,dim_2",
    ] {
        for separator in [",", ";", "\t"] {
            let text = format!("{heading}\n{body}").replace(',', separator);
            assert_eq!(read_words(text.as_bytes(), None), expected, "{text:?}");
        }
    }
    let wide = format!("\u{feff}{body}");
    let wide = Vec::from_iter(wide.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(read_words(&wide, None), expected);
    assert_eq!(read_words(&[b"word,x\xb0,y,z\n", body.as_bytes()].concat(), None), expected);
}

#[test]
fn a_first_word_is_never_dropped_for_a_heading() {
    for (bytes, fault) in [
        (&b"oat,0,1,2\ntea,1,1,1"[..], "line 1 could be a row or the numbers of columns"),
        (b"oat,NA,NA,NA\ntea,1,1,1", "line 1: \"NA\" is not a finite number"),
        (b"oat,(1),(2),3-\ntea,1,1,1", "line 1: \"(1)\" is not a finite number"),
        (b"oat 1, 2, 3, 4", "line 1 has 4 values"),
        (b"oat,1,1,1\nrye bread,1,1", "line 2 has 2 values"),
        (b"oat,1,x,2\ntea,1,1,1", "line 1: \"x\" is not a finite number"),
        (b"tea,1,1,1\ncaf\xe9,1,1,1", "line 2: \"caf\u{fffd}\" is not UTF-8"),
        (b"\x1f\x8b\x08\0", "the file is gzipped; unpack it"),
        (b"1 3\ntea \0\0\x80?\0\0\x80?\0\0\x80?", "the file is binary"),
    ] {
        let error = read_words(bytes, None).unwrap_err();
        assert!(error.contains(fault), "{error}");
    }
    assert_eq!(read_words(b"oat,0,1,2\ntea,1,1,1", Some(Format::Text)).unwrap().len(), 2);
    for text in ["word 1 2 3\ntea 1 1 1", ", 0.5 1 2\n\u{fffd} 1 1 1", "1 3\ntea 1 1 1\n"] {
        let count = if text.starts_with('1') { 1 } else { 2 };
        assert_eq!(read_words(text.as_bytes(), None).unwrap().len(), count, "{text:?}");
    }
}

#[test]
fn words_are_decoded_as_the_encoding_says() {
    let read = |bytes: &[u8], encoding| {
        file::read(bytes, ("items", 2), Reading { encoding: Some(encoding), ..words(None) })
    };
    let expected = BTreeMap::from([(word_key("café"), vec![1.0, 2.0])]);
    assert_eq!(read(b"caf\xe9,1,2", "windows-1252").unwrap(), expected);
    assert_eq!(read("\u{feff}café,1,2".as_bytes(), "windows-1252").unwrap(), expected);
    assert!(read(b"tea,1,2", "klingon").unwrap_err().to_string().contains("`encoding` must be"));
}

#[test]
fn a_faulty_file_is_refused_with_its_line() {
    for (text, dim, fault) in [
        ("1:1 2\n\n2:1 2 3\n", 2, "line 3 has 3 values, and the table's rows have 2"),
        ("1:1 2\n2:1", 2, "line 2 has 1 values"),
        ("1,1,2\n2,,2", 2, "line 2: \"\" is not a finite number"),
        ("1:1 nan", 2, "line 1: \"nan\" is not a finite number"),
        ("1,1,(2.25)", 2, "line 1: \"(2.25)\" is not a finite number"),
        ("1:1 1e39", 2, "is not a finite number"),
        ("1:1 2\n1:3 4", 2, "line 2 repeats the key \"1\""),
        ("1.2E+18:1 2", 2, "line 1: the key \"1.2E+18\" is not a whole number"),
        ("the 1 2", 2, "give `--words`"),
        ("3 2\n1 1 2\n", 2, "line 1 announces 3 rows, and the file has 1"),
        ("1 3\n1 1 2 3\n", 2, "line 1 announces rows of 3 values"),
        ("1 1\n5 0.5\n", 1, "could be a row or word2vec's header"),
        ("5:1,5", 1, "line 1 has 2 values"),
        ("1;0.5;1\n2;1,234;1", 2, "line 2 has a decimal comma"),
        ("id,a,b\n", 2, "no rows"),
        ("7;0,5;1,25", 4, "line 1 has 2 values"),
        ("7 0,5 1,25", 4, "line 1 has 2 values"),
        ("0,1,2\n7,0.5,1", 2, "line 1 could be a row or the numbers of columns"),
        ("the 0.5 1 2\nof 1 2 3", 2, "line 1: the key \"the\""),
        ("7.000e+00 1 2", 2, "write keys as plain digits"),
    ] {
        let error = format!("{:#}", read(text, dim).unwrap_err());
        assert!(error.contains(fault), "{text:?}: {error}");
    }
}

#[test]
fn a_state_dict_gives_rows_keyed_from_zero() {
    let bytes = Vec::from_iter([1.0, 2.0, 3.0, 4.0].into_iter().flat_map(f64::to_le_bytes));
    let view = |shape: [usize; 2]| TensorView::new(Dtype::F64, shape.into(), &bytes).unwrap();
    let model = safetensors::serialize(
        [("items.weight", view([2, 2])), ("out.weight", view([1, 4]))],
        None,
    )
    .unwrap();
    let read = |name, dim| {
        file::read(&model, (name, dim), Reading::default()).map_err(|error| error.to_string())
    };
    assert_eq!(read("items", 2), Ok([(0, vec![1.0, 2.0]), (1, vec![3.0, 4.0])].into()));
    assert!(read("items", 4).unwrap_err().contains("the shape [2, 2]"));
    assert!(read("users", 2).unwrap_err().contains("no tensor \"users\""));
}
