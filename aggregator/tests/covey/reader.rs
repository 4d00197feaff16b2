//! The client's reader, on files as people save them.

use covey_engine::{Dataset, Graph, Values};
use covey_model::data::{self, Cell, Counts, Dialect, Reader};
use covey_shared::task::Task;

/// The ONNX element types.
pub const FLOAT: u8 = 1;
const INTEGER: u8 = 7;

/// A dense layer over an input `x`, written as protobuf by hand.
pub fn dense(element: u8, shape: &[usize], outputs: usize) -> Graph {
    fn varint(value: usize) -> Vec<u8> {
        if value < 128 {
            vec![value as u8]
        } else {
            [vec![value as u8 | 128], varint(value >> 7)].concat()
        }
    }
    let number = |tag: usize, value: usize| [varint(tag << 3), varint(value)].concat();
    let bytes = |tag: usize, value: &[u8]| {
        [varint(tag << 3 | 2), varint(value.len()), value.into()].concat()
    };
    let text = |tag, value: &str| bytes(tag, value.as_bytes());
    let node = |op, inputs: &[&str], output, rest: Vec<u8>| {
        let inputs = inputs.iter().flat_map(|name| text(1, name)).collect();
        bytes(1, &[inputs, text(2, output), text(4, op), rest].concat())
    };
    let len: usize = shape.iter().product();
    let values: Vec<u8> = (0..len * outputs).flat_map(|at| (at as f32).to_le_bytes()).collect();
    let axes = shape.iter().flat_map(|&axis| bytes(1, &number(1, axis))).collect();
    let axes = [bytes(1, &text(2, "N")), axes].concat();
    let kind = bytes(1, &[number(1, element.into()), bytes(2, &axes)].concat());
    let graph = [
        node(
            "Cast",
            &["x"],
            "real",
            bytes(5, &[text(1, "to"), number(3, 1), number(20, 2)].concat()),
        ),
        node("Flatten", &["real"], "flat", Vec::new()),
        node("MatMul", &["flat", "w"], "y", Vec::new()),
        bytes(
            5,
            &[number(1, len), number(1, outputs), number(2, 1), text(8, "w"), bytes(9, &values)]
                .concat(),
        ),
        bytes(11, &[text(1, "x"), bytes(2, &kind)].concat()),
        bytes(12, &text(1, "y")),
    ];
    Graph::from_onnx(&[number(1, 10), bytes(7, &graph.concat()), bytes(8, &number(2, 18))].concat())
        .unwrap()
}

/// `keys` are those of `[data]`. They go through JSON, as they do on their way to a client.
pub fn reader(graph: &Graph, keys: &str, is_training: bool) -> Reader {
    let task = Task::from_toml(&format!("name = 't'\nmodel = 'm'\n[data]\n{keys}")).unwrap();
    let options = covey_model::fit_options(&task.train, 0).unwrap();
    let data = data::parse(&task.data.to_json()).unwrap();
    Reader::new(&data, graph, is_training.then_some(&options)).unwrap()
}

pub fn floats(values: &Values) -> Vec<f32> {
    match values {
        Values::F32(values) => values.clone(),
        Values::I64(_) => unreachable!("these models have no tables"),
        Values::I32(values) => values.iter().map(|&value| value as f32).collect(),
    }
}

/// The first input and the labels.
pub fn tensors(data: Dataset) -> (Vec<f32>, Vec<f32>) {
    (floats(&data.inputs[0].1), data.labels.as_ref().map(floats).unwrap_or_default())
}

fn dataset(mut reader: Reader, file: &[u8]) -> Result<Dataset, String> {
    let read = reader.decode(file, None).and_then(|text| reader.csv(&text, Dialect::default()));
    read.and_then(|()| reader.finish()).map_err(|error| {
        assert_eq!(error.code(), "invalid-data");
        error.to_string()
    })
}

fn read(graph: &Graph, keys: &str, file: &str) -> Result<(Vec<f32>, Vec<f32>), String> {
    dataset(reader(graph, keys, true), file.as_bytes()).map(tensors)
}

const KEYS: &str = "features = ['bill_length', 'mass']\nlabel = 'species'\nclasses = ['Adelie', 'Gentoo', 'Émpereur']\n";
const HEADER: &str = "bill_length,mass,species\n";

fn penguins(keys: &str, file: &str) -> Result<(Vec<f32>, Vec<f32>), String> {
    read(&dense(FLOAT, &[2], 3), &format!("{KEYS}{keys}"), file)
}

#[track_caller]
pub fn refused<T: std::fmt::Debug, E: ToString>(result: Result<T, E>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "wanted {expected:?} in: {message}");
}

#[test]
fn a_file_as_people_save_it_gives_the_tensors_of_the_clean_one() {
    let clean = "bill_length,mass,species\n39.5,3750,Gentoo\n-0.25,1200,Émpereur\n";
    let files = [
        clean.into(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.trim_end().into(),
        format!("\n\n{}\u{1a}", clean.replace('\n', "\n\n,,\n  \n")),
        format!("Penguins, by species and mass\nspecies\n,,\n{clean}"),
        format!("sep=;\n{}", clean.replace(',', ";")),
        clean.replace(',', ";").replace('.', ","),
        clean.replace(',', "\t"),
        clean.replace(',', "\t").replace('.', ","),
        clean.replace(',', "|"),
        clean.replace(',', " , "),
        clean.replace('\n', ",,\n"),
        clean.to_uppercase(),
        clean.replace('É', "E\u{301}"),
        clean.replace("bill_length", "Bill Length").replace("Gentoo", " \"Gentoo\""),
        clean.replace("Gentoo\n", &format!("Gentoo\n\u{feff}{HEADER}")),
        clean.replace("3750", "\"3,750\"").replace('-', "−").replace("1200", "1.2E+03"),
        "bill_length;mass;species\n39,5;3.750;Gentoo\n-0,25;1\u{202f}200,0;Émpereur".into(),
        "species,mass,bill_length\nGentoo,3750,39.5\nÉmpereur,1200,-.25".into(),
        ",bill_length,note,mass,species,more\n0,39.5,\"a, \"\"b\"\"\nc;d\",3750,Gentoo,5\"\n1,-0.25,NA,1200,Émpereur,".into(),
    ];
    for file in files {
        let expected = (vec![39.5, 3750.0, -0.25, 1200.0], vec![1.0, 2.0]);
        assert_eq!(penguins("", &file), Ok(expected), "{file:?}");
    }
}

#[test]
fn a_bad_cell_is_named_by_its_line_and_column() {
    let cases = [
        ("1,,Adelie,", "row 6, column \"mass\": an empty cell stands for a missing value"),
        ("NA,1,Adelie,", "row 6, column \"bill_length\": \"NA\" stands for a missing"),
        ("1,heavy,Adelie,", "row 6, column \"mass\": \"heavy\" is not a number"),
        ("1,3 kg,Adelie,", "\"3 kg\" is not a plain number"),
        ("1,inf,Adelie,", "row 6, column \"mass\": \"inf\" must be within"),
        ("1,1e39,Adelie,", "\"1e39\" must be within"),
        ("1,\"2,5\",Adelie,", "\"2,5\" has another decimal mark"),
        ("1,2,Emu,", "row 6, column \"species\": \"Emu\" is not among the task's classes"),
        ("1,2,1,", "\"1\" is not among the task's classes"),
        ("1,2,,", "row 6, column \"species\": an empty cell"),
        ("1,2", "row 6, column \"species\": the header has 4 cells, and the row has 2"),
        ("1,2,5,Adelie,x", "row 6: the header has 4 cells, and the row has 5"),
        ("1,2,5,Adelie,", "row 6: the header has 4 cells, and the row has 5"),
        ("1,2,Adelie,\"open\n1,2,Adelie,", "row 6: it has a quote that is never closed"),
        ("1,2,Adelie,\"open\n1,2,Adelie,\"again", "row 6: it has a quote that is never closed"),
    ];
    for (row, expected) in cases {
        let file =
            format!("Title\nbill_length,mass,species,note\n1.5,2,Adelie,\"two\nlines\"\n\n{row}\n");
        for ending in ["\n", "\r\n", "\r"] {
            refused(penguins("", &file.replace('\n', ending)), expected);
        }
    }
}

#[test]
fn a_file_that_cannot_be_the_tasks_is_refused() {
    refused(penguins("", ""), "is empty");
    refused(penguins("", HEADER), "no examples");
    refused(penguins("", "1,2,Adelie\n"), "needs a header");
    refused(
        penguins("", "Title\nbill,mass,species\n1,2,Adelie"),
        "no column \"bill_length\" among \"bill\", \"mass\"",
    );
    refused(
        penguins("", "bill_length,mass,mass,species\n1,2,3,Adelie"),
        "several columns are named \"mass\"",
    );
    refused(penguins("delimiter = ';'", &format!("{HEADER}1,2,Adelie")), "no column");
    refused(
        penguins("", &format!("{HEADER}{}1", ",".repeat(1 << 18))),
        "row 2: it is past the limit",
    );
    refused(
        read(&dense(FLOAT, &[2], 3), "features = ['t', 'T']", "t,label\n1,0"),
        "could be either",
    );
    assert!(data::check_csv_size(256 << 20).is_ok());
    refused(data::check_csv_size((256 << 20) + 1), "the limit is 256 MiB");
    refused(data::parse(br#"{"whiten":true}"#), "needs a newer version");
    refused(data::parse(br#"{"inputs":{"x":{"whiten":true}}}"#), "needs a newer version");
}

#[test]
fn a_number_that_could_be_either_is_never_guessed() {
    let mass = |keys, file: &str| penguins(keys, file).map(|(x, _)| x[1]);
    let semicolons = "bill_length;mass;species\n1;1,234;Adelie\n";
    refused(
        mass("", semicolons),
        "row 2, column \"mass\": \"1,234\" could be 1234 or 1.234; set `decimal`",
    );
    refused(mass("", &semicolons.replace(',', ".")), "could be 1.234 or 1234");
    refused(mass("", &format!("{HEADER}1,\"1,234\",Adelie")), "could be 1234 or 1.234");
    assert_eq!(mass("", &format!("{HEADER}1,1.234,Adelie")), Ok(1.234));
    assert_eq!(mass("", &format!("{semicolons}0,5;1;Adelie")), Ok(1.234));
    assert_eq!(mass("", &format!("{semicolons}0.5;1;Adelie")), Ok(1234.0));
    refused(
        mass("", &format!("{HEADER}1,1.234,Adelie\n\"1,5\",2,Adelie")),
        "could be 1.234 or 1234",
    );
    assert_eq!(mass("decimal = ','", semicolons), Ok(1.234));
    refused(mass("decimal = ','", &format!("{HEADER}1,1.5,Adelie")), "where `decimal` is \",\"");
    refused(mass("missing = 'skip'\nfill = 0", semicolons), "could be");

    let mut overridden = reader(&dense(FLOAT, &[2], 3), &format!("{KEYS}decimal = ','"), true);
    overridden.csv(semicolons, Dialect { delimiter: None, decimal: Some('.') }).unwrap();
    assert_eq!(tensors(overridden.finish().unwrap()).0, [1.0, 1234.0]);
}

#[test]
fn missing_cells_are_skipped_or_filled_where_the_task_says() {
    let file = format!("{HEADER}1,NA,Adelie\n#DIV/0!,2,Gentoo\n3,4,Gentoo\n");
    assert_eq!(penguins("missing = 'skip'", &file), Ok((vec![3.0, 4.0], vec![1.0])));
    assert_eq!(penguins("fill = 7\nscale = 2", &file).unwrap().0, [2.0, 14.0, 14.0, 4.0, 6.0, 8.0]);
    assert_eq!(
        penguins("fill = { mass = 9 }\nmissing = 'skip'", &file).unwrap().0,
        [1.0, 9.0, 3.0, 4.0]
    );
    refused(penguins("fill = 0", &format!("{HEADER}1,2,NA")), "column \"species\"");
    refused(penguins("fill = 0", &format!("{HEADER}1,[Date],Adelie")), "not a number");
    refused(
        penguins("fill = 0", &format!("{HEADER}1,2,Adelie\nTotal,2,Adelie")),
        "it holds totals",
    );
    refused(penguins("fill = 0", &format!("{HEADER}1,$2,Adelie")), "not a plain number");
    refused(penguins("missing = 'skip'", &format!("{HEADER}1,,Adelie")), "every row was skipped");
    refused(penguins("missing = 'skip'", &format!("{HEADER}1,2,Emu")), "\"Emu\"");
    assert_eq!(
        penguins("unlisted = 'skip'", &format!("{HEADER}1,2,Emu\n3,4,Adelie")).unwrap().0,
        [3.0, 4.0]
    );
}

#[test]
fn yes_and_no_are_numbers_and_no_other_word_is_missing() {
    let answers = format!("{HEADER}yes,No,Adelie\n YES ,true,Adelie");
    for keys in ["", "fill = 7", "missing = 'skip'"] {
        assert_eq!(penguins(keys, &answers).unwrap().0, [1.0, 0.0, 1.0, 1.0]);
        for word in ["maybe", "ja", "Y", "-", "#REF!"] {
            let file = format!("{answers}\n1,{word},Adelie");
            refused(penguins(keys, &file), &format!("column \"mass\": \"{word}\" is not a number"));
        }
    }
}

#[test]
fn a_missing_cell_is_refused_with_the_cure_that_fits() {
    let cause = "\"?\" stands for a missing value";
    let fill = format!("{cause}; the task needs a `fill` for this column");
    let (feature, label) = (format!("{HEADER}1,?,Adelie"), format!("{HEADER}1,2,?"));
    refused(penguins("", &feature), &format!("{fill}, or `missing = \"skip\"`"));
    refused(penguins("fill = 0", &label), &format!("{cause}; remove the row"));
    let predicting = reader(&dense(FLOAT, &[2], 3), KEYS, false);
    assert!(dataset(predicting, feature.as_bytes()).unwrap_err().ends_with(&fill));
}

#[test]
fn replaced_cells_are_counted_in_the_rows_that_are_kept() {
    let keys = "features = ['age', 'region']\ncategories = { region = ['EU'] }\n\
        fill = { age = 3, region = 'EU' }\nunlisted = 'other'\nmissing = 'skip'";
    let mut reader = reader(&dense(FLOAT, &[3], 2), keys, true);
    let file = "age,region,label\n1,EU,0\n,,0\nNA,Asia,1\n,Asia,\n2,Mars,1";
    reader.csv(file, Dialect::default()).unwrap();
    assert_eq!(reader.counts(), Counts { skipped: 1, filled: 3, unlisted: 2 });
}

#[test]
fn a_row_that_lacks_a_cell_is_never_shifted() {
    let read = |file: &str| penguins("fill = 0", file).map(|(x, _)| x);
    let noted = "species,bill_length,mass,year\nAdelie,1,2,2007\nAdelie,2,2007";
    refused(read(noted), "row 3: the header has 4 cells, and the row has 3");
    refused(penguins("missing = 'skip'", noted), "row 3: the header has 4");
    let ended = "species,bill_length,mass\nAdelie,1,2,\n";
    refused(read(&format!("{ended}Adelie,2,")), "row 3: an earlier row has 4 cells");
    let cut = "species,bill_length,mass\nAdelie,1,2\nAdelie,2";
    refused(penguins("missing = 'skip'", cut), "row 3, column \"mass\": the header has 3 cells");
    assert_eq!(read(&format!("{ended}Adelie,3,4\nAdelie,5,,")).unwrap(), [1., 2., 3., 4., 5., 0.]);
}

#[test]
fn a_delimiter_after_the_header_alone_asks_for_no_cell() {
    let read =
        |rows| penguins("fill = 9", &format!("species,bill_length,mass,\n{rows}")).map(|(x, _)| x);
    assert_eq!(read("Adelie,2,\nAdelie,3,4\nAdelie,5,").unwrap(), [2., 9., 3., 4., 5., 9.]);
    refused(
        read("Adelie,3,4,\nAdelie,2,"),
        "row 3: an earlier row has 4 cells, and this one has 3",
    );
    refused(
        read("Adelie,2,\nAdelie,3,4,"),
        "row 3: an earlier row has 3 cells, and this one has 4",
    );
    refused(read("Adelie,2"), "row 2, column \"mass\": the header has 4 cells");
}

fn encoded(keys: &str, file: &[u8]) -> Result<Vec<f32>, String> {
    let reader = reader(&dense(FLOAT, &[2], 3), &format!("{KEYS}{keys}"), true);
    dataset(reader, file).map(|data| tensors(data).1)
}

#[test]
fn text_is_decoded_by_its_mark_or_its_encoding_and_never_guessed() {
    let (latin, stated) = (b"bill_length,mass,species\n1,2,\xc9mpereur", "encoding = 'latin1'");
    assert_eq!(encoded(stated, latin), Ok(vec![2.0]));
    for keys in ["", "unlisted = 'skip'"] {
        let expected = "row 2, column \"species\": \"\u{fffd}mpereur\" has a byte that is not";
        refused(encoded(keys, latin), expected);
    }
    assert_eq!(encoded("", b"bill_length,\xb0C,mass,species\n1,\xb1,2,Gentoo"), Ok(vec![1.0]));
    refused(encoded("", b"bill_length,ma\xdf,species\n1,2,Gentoo"), "set `encoding`");
    refused(encoded("encoding = 'ansi'", latin), "`encoding` must be a name such as");

    let marked = format!("\u{feff}{HEADER}1,2,Émpereur");
    let wide = |order: fn(u16) -> [u8; 2]| Vec::from_iter(marked.encode_utf16().flat_map(order));
    for file in [marked.clone().into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        assert_eq!([encoded("", &file), encoded(stated, &file)], [Ok(vec![2.0]), Ok(vec![2.0])]);
    }
    let unmarked = &wide(u16::to_le_bytes)[2..];
    refused(encoded("", unmarked), "If it is text in UTF-16, set `encoding`");
    assert_eq!(encoded("encoding = 'utf-16le'", unmarked), Ok(vec![2.0]));
}

#[test]
fn a_binary_file_is_refused_as_what_it_is() {
    let noise = Vec::from_iter((1..=255).cycle().take(2000));
    for (file, expected) in [
        (&b"\x1f\x8b\x08\0\0\0\0\0\0\x03KL"[..], "the file is gzipped; unpack it"),
        (b"PK\x03\x04\x14\0\x06\0", "a workbook or a ZIP archive; save the sheet as CSV"),
        (b"PAR1\x15\x04\x15", "a Parquet file"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "the file is binary"),
        (&noise, "the file is binary"),
    ] {
        refused(encoded("", file), expected);
        refused(encoded("encoding = 'windows-1252'", file), expected);
    }
    assert_eq!(encoded("", b"bill_length,mass,species,note\n1,2,Gentoo,a\0b"), Ok(vec![1.0]));
}

#[test]
fn prediction_needs_no_labels_and_drops_no_row() {
    let predict = |keys: &str, width, file: &str| {
        dataset(reader(&dense(FLOAT, &[width], 3), keys, false), file.as_bytes()).map(tensors)
    };
    assert_eq!(predict(KEYS, 2, "mass,bill_length\n1,2"), Ok((vec![2.0, 1.0], vec![])));
    refused(predict(&format!("{KEYS}missing = 'skip'"), 2, "mass,bill_length\n1,2\n3,"), "row 3");
    assert_eq!(predict("features = ['a']", 1, "a\n1,5\n2").unwrap().0, [1.5, 2.0]);
    assert_eq!(predict("", 2, "Title\na,label,b\n1,0,2").unwrap().0, [1.0, 2.0]);
    assert_eq!(predict("", 2, ",a,b\n0,1,2").unwrap().0, [1.0, 2.0]);
    refused(predict("", 2, "1,2\n3,4"), "needs a header");
}

#[test]
fn without_names_the_label_is_label_and_the_rest_are_features() {
    let graph = dense(FLOAT, &[2], 3);
    assert_eq!(read(&graph, "", ",b,Label,a\n0,5,2.0,6"), Ok((vec![5.0, 6.0], vec![2.0])));
    refused(
        read(&graph, "", "id,b,label,a\n0,5,2,6"),
        "lists no `features`, and the model takes 2",
    );
    refused(read(&graph, "", "a,b,y\n1,2,0"), "`data.label` can name another");
    refused(
        read(&graph, "", "a,b,label\n1,2,3"),
        "row 2, column \"label\": \"3\" must be a whole number from 0 to 2",
    );
    refused(read(&graph, "", "a,b,label\n1,2,cat"), "the task lists no `classes`");
}

#[test]
fn categories_are_one_hot_or_indexes_and_are_not_scaled() {
    let keys = |rest: &str| {
        format!(
            "features = ['region', 'age', 'size']\ncategories = {{ region = ['EU', 'NA'], size = [1, 2] }}\n{rest}"
        )
    };
    let x = |element, width, rest, rows: &str| {
        let file = format!("age,region,size,label\n{rows}");
        read(&dense(element, &[width], 2), &keys(rest), &file).map(|(x, _)| x)
    };
    for scale in ["scale = 0.5", "scale = [0.5]", "scale = [9, 0.5, 9]"] {
        assert_eq!(x(FLOAT, 5, scale, "40,NA,1.0,0"), Ok(vec![0.0, 1.0, 20.0, 1.0, 0.0]));
    }
    assert_eq!(x(INTEGER, 3, "offset = -1", "40,na,2,0"), Ok(vec![1.0, 39.0, 1.0]));
    refused(x(INTEGER, 3, "", "40.5,EU,2,0"), "column \"age\": \"40.5\" must be a whole number");
    refused(x(FLOAT, 5, "", "40,Asia,1,0"), "row 2, column \"region\": \"Asia\" is not among");
    assert_eq!(
        x(FLOAT, 7, "unlisted = 'other'", "4,Asia,1,0"),
        Ok(vec![0.0, 0.0, 1.0, 4.0, 1.0, 0.0, 0.0])
    );
    assert_eq!(
        x(INTEGER, 3, "unlisted = 'other'\nfill = { size = 2 }", "4,Asia,,0"),
        Ok(vec![2.0, 4.0, 1.0])
    );
    refused(
        x(INTEGER, 3, "fill = { region = 'Asia' }", "4,EU,1,0"),
        "`data.fill` for column \"region\"",
    );
}

#[test]
fn labels_take_the_form_that_the_loss_needs() {
    let y = |outputs, keys: &str, loss: &str, rows: &str| {
        let keys = format!("features = ['x']\n{keys}\n[train]\nloss = '{loss}'");
        read(&dense(FLOAT, &[1], outputs), &keys, &format!("x,label,b\n{rows}")).map(|(_, y)| y)
    };
    let binary = "binary-cross-entropy";
    assert_eq!(y(1, "scale = 2", "mse", "1,-2.5,"), Ok(vec![-2.5]));
    assert_eq!(y(2, "label = ['b', 'label']", "mae", "1,3,4"), Ok(vec![4.0, 3.0]));
    assert_eq!(y(1, "", binary, "1,TRUE,\n1,false,\n1,0.5,"), Ok(vec![1.0, 0.0, 0.5]));
    assert_eq!(y(1, "classes = ['no', 'yes']", "hinge", "1,Yes,\n1,no,"), Ok(vec![1.0, 0.0]));
    assert_eq!(y(3, "classes = ['a', 'b', 'c']", binary, "1,c,"), Ok(vec![0.0, 0.0, 1.0]));
    assert_eq!(y(3, "classes = [3, 1, 2]", "cross-entropy", "1,1,\n1,3.0,"), Ok(vec![1.0, 0.0]));
    assert_eq!(y(3, "", "cross-entropy", "1,-100,"), Ok(vec![-100.0]));
    let totalled = "id,x,label\nsum,1,2\nb,3,4\nTotal,4,6\n,,\n";
    let regression = "features = ['x']\n[train]\nloss = 'mse'";
    refused(read(&dense(FLOAT, &[1], 1), regression, totalled), "row 4: it holds totals");
    refused(y(1, "", binary, "1,2,"), "must be from 0 to 1");
    refused(y(2, "", "mse", "1,2,3"), "takes 2 labels a row");

    let weighted =
        |file: &[u8]| dataset(reader(&dense(FLOAT, &[1], 2), "weight = 'w'", true), file);
    assert_eq!(weighted(b"w,x,label\n3,1,0").unwrap().weights, Some(vec![3.0]));
    refused(weighted(b"w,x,label\n-3,1,0"), "column \"w\": \"-3\" must be at least 0");
}

#[test]
fn rows_are_read_as_a_file_is() {
    let names = ["Species", "mass", "unused", "bill_length"].map(String::from);
    let text = |text: &'static str| Cell::Text(text.into());
    let rows = [
        [text("Gentoo"), Cell::Number(2.0), Cell::Missing, text("1.5")],
        [Cell::Number(2.0), text("4"), Cell::Missing, Cell::Number(3.0)],
        [text("Gentoo"), Cell::Number(f64::NAN), Cell::Missing, Cell::Number(3.0)],
    ];
    let read = |count: usize| {
        let mut reader = reader(&dense(FLOAT, &[2], 3), KEYS, true);
        rows[..count]
            .iter()
            .try_for_each(|row| reader.rows(&names, 1, &|_, at| row[at].clone()))?;
        reader.finish().map(tensors)
    };
    assert_eq!(read(2).unwrap(), (vec![1.5, 2.0, 3.0, 4.0], vec![1.0, 2.0]));
    refused(read(3), "rows[2], column \"mass\": NaN stands for a missing value");
    refused(read(0), "no examples");
}

#[test]
fn each_of_several_inputs_has_its_own_columns() {
    let graph =
        Graph::from_onnx(&std::fs::read(crate::support::fixture("ranking.onnx")).unwrap()).unwrap();
    let tables = graph.inputs().iter().zip(["who", "good", "bad"]).map(|(port, column)| {
        format!("[data.inputs.{}]\nfeatures = ['{column}']\noffset = -1\n", port.name)
    });
    let loss = format!("[train]\nloss = {{ output = '{}' }}", graph.outputs()[1].name);
    let keys: String = tables.chain([loss]).collect();
    let data = dataset(reader(&graph, &keys, true), b"bad,who,good\n1,2,3\n4,5,6").unwrap();
    let inputs: Vec<Values> = data.inputs.into_iter().map(|(_, values)| values).collect();
    assert_eq!(inputs, [[1, 4], [2, 5], [0, 3]].map(|ids| Values::I32(ids.into())));
    assert_eq!(data.labels, None);
    refused(
        dataset(reader(&graph, &keys, true), b"bad,who,good\n1,0,3"),
        "row 2, column \"who\": \"0\" must be a whole number from 0 to",
    );
}

#[test]
fn a_file_longer_than_a_slice_is_read_whole() {
    let rows = 200_000;
    let body: String = (0..rows).map(|row| format!("{row},7,Gentoo\r\n")).collect();
    let (x, y) = penguins("", &format!("{HEADER}{body}")).unwrap();
    assert!(y.len() == rows && x.chunks(2).zip(0..).all(|(x, row)| x == [row as f32, 7.0]));
    refused(penguins("", &format!("{HEADER}{body}1,x,Gentoo")), "row 200002,");
}
