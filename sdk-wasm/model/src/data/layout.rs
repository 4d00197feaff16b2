//! Fits a task's `[data]` to its model: which fields make up each input, the labels and the weight.

use std::sync::Arc;

use covey_engine::{Element, FitOptions, Graph, Labels, Port};
use covey_shared::data::{Data, Fill, Filler, Input, Unlisted};

use super::cell::{Cell, list, quote};
use super::field::{Field, Kind, Range, Scaling};
use super::number::Decimal;
use super::words::Words;

const DEFAULT_LABEL: &str = "label";

pub(super) struct Layout {
    pub data: Data,
    pub graph: Graph,
    /// `None` for prediction.
    pub training: Option<Training>,
}

#[derive(Clone, Copy)]
pub(super) struct Training {
    pub labels: Labels,
    pub per_row: usize,
    ignored: Option<f64>,
}

/// One input of the model, with its keys.
pub(super) struct Feed<'a> {
    pub index: usize,
    pub port: &'a Port,
    pub keys: Input,
    /// The table of the task file that has those keys.
    pub table: String,
}

impl Layout {
    pub fn new(data: &Data, graph: &Graph, options: Option<&FitOptions>) -> Result<Self, String> {
        let training = options.map(|options| {
            let (labels, per_row) = graph.labels(options).map_err(|error| error.to_string())?;
            let ignored = options.ignore_label.filter(|_| labels != Labels::Numbers).map(f64::from);
            Ok::<_, String>(Training { labels, per_row, ignored })
        });
        Ok(Self { data: data.clone(), graph: graph.clone(), training: training.transpose()? })
    }

    pub fn feeds(&self) -> Result<Vec<Feed<'_>>, String> {
        let (ports, tables) = (self.graph.inputs(), &self.data.inputs);
        if let ([port], true) = (ports, tables.is_empty()) {
            return Ok(vec![Feed {
                index: 0,
                port,
                keys: self.data.only_input(),
                table: "data".into(),
            }]);
        }
        let names: Vec<String> = ports.iter().map(|port| port.name.clone()).collect();
        let mismatch =
            |problem: String| format!("{problem}; the model's inputs are {}", list(&names));
        if let Some(name) = tables.keys().find(|name| !names.contains(name)) {
            return Err(mismatch(format!("`data.inputs.{name}` names no input")));
        }
        let feed = |(index, port): (usize, _)| {
            let table = format!("data.inputs.{}", names[index]);
            let keys = tables
                .get(&names[index])
                .filter(|keys| keys.features.is_some() || ports.len() == 1);
            let keys =
                keys.ok_or_else(|| mismatch(format!("the task needs `{table}.features`")))?;
            Ok(Feed { index, port, keys: keys.clone(), table })
        };
        ports.iter().enumerate().map(feed).collect()
    }

    /// The fields that make up an input, from columns with these names.
    pub fn features(&self, feed: &Feed, names: &[String]) -> Result<Vec<Field>, String> {
        let Feed { port, table, .. } = feed;
        let one_hot = port.element == Element::F32;
        let has_other = self.data.unlisted == Unlisted::Other;
        let takes_keys = self.graph.takes_keys(feed.index);
        let is_changed = |name| self.data.categories.contains_key(name);
        if takes_keys
            && (names.iter().any(is_changed)
                || Input { features: None, ..feed.keys.clone() } != Input::default())
        {
            let input = quote(&port.name);
            return Err(format!(
                "input {input} takes keys, which have no `categories`, `scale` or `offset`"
            ));
        }
        let mut fields = Vec::new();
        for name in names {
            let kind = match self.data.categories.get(name) {
                Some(words) => {
                    Kind::Category { words: Arc::new(Words::new(words)), has_other, one_hot }
                }
                None if takes_keys => Kind::Key,
                None => Kind::Number { scaling: Scaling::NONE, range: Range::Any },
            };
            let fill = self.fill(name, &kind);
            fields.push(Field { name: name.clone(), tensor: feed.index, kind, fill });
        }
        let (width, wanted) = (fields.iter().map(Field::width).sum::<usize>(), port.row_len());
        if width != wanted {
            let input = quote(&port.name);
            let counted = if width == names.len() { "" } else { ", with one for each category" };
            return Err(match feed.keys.features {
                Some(_) => format!(
                    "`{table}.features` gives {width} values{counted}, and the model's input {input} takes {wanted}"
                ),
                None => format!(
                    "the task lists no `features`, and the model takes {wanted} values, not these {width} columns: {}",
                    list(names)
                ),
            });
        }

        let numbers = fields.iter().filter(|field| field.is_number()).count();
        let shape = if numbers == wanted { &port.row_shape } else { &vec![numbers] };
        let mut scalings = feed.scalings(&fields, shape)?.into_iter();
        let (bounds, mut at) = (self.graph.bounds(feed.index), 0);
        for field in &mut fields {
            let bound = bounds.get(at % bounds.len().max(1)).filter(|&&bound| bound != usize::MAX);
            let name = quote(&field.name);
            match (&mut field.kind, bound) {
                (Kind::Number { scaling, range }, _) => {
                    *scaling = scalings.next().unwrap_or(Scaling::NONE);
                    let whole = if one_hot { Range::Any } else { Range::Whole };
                    *range = bound.map_or(whole, |&bound| Range::Index(bound));
                }
                (Kind::Category { words, one_hot: false, .. }, Some(&bound)) => {
                    let count = words.listed.len() + usize::from(has_other);
                    if count > bound {
                        return Err(format!(
                            "column {name} has {count} categories, and the model has room for {bound}"
                        ));
                    }
                }
                _ => {}
            }
            if let Some(fill) = &field.fill
                && let Err(flaw) = field.value(fill, Decimal::Stated('.'))
            {
                return Err(format!(
                    "`data.fill` for column {name}: {}",
                    field.explain(fill, &flaw)
                ));
            }
            at += field.width();
        }
        Ok(fields)
    }

    fn fill(&self, column: &str, kind: &Kind) -> Option<Cell<'static>> {
        match self.data.fill.as_ref()? {
            Fill::All(number) => {
                matches!(kind, Kind::Number { .. }).then_some(Cell::Number(*number))
            }
            Fill::Each(fills) => fills.get(column).map(|filler| match filler {
                Filler::Number(number) => Cell::Number(*number),
                Filler::Word(word) => Cell::Text(word.clone().into()),
            }),
        }
    }

    pub fn label_names(&self) -> Vec<String> {
        let stated = self.data.label.as_ref().map(|label| label.as_slice().to_vec());
        stated.unwrap_or_else(|| vec![DEFAULT_LABEL.into()])
    }

    /// The fields of the labels in these columns. There are none where no labels are used.
    pub fn labels(&self, names: Vec<String>) -> Result<Vec<Field>, String> {
        let Some(Training { labels: kind, per_row, ignored }) =
            self.training.filter(|training| training.labels != Labels::Unused)
        else {
            return Ok(Vec::new());
        };
        let mut classes = self.data.classes.as_deref();
        let mut one_hot = false;
        match (kind, classes) {
            (Labels::Classes(scored), _) => self.check_classes(scored)?,
            // Each column is the target of one output, which a class merely names.
            _ if names.len() > 1 => classes = None,
            (_, Some(_)) if per_row > 1 => {
                self.check_classes(per_row)?;
                one_hot = true;
            }
            (_, Some(listed)) if listed.len() != 2 => {
                let count = listed.len();
                return Err(format!(
                    "`data.classes` lists {count} classes, and a model with one score tells two apart"
                ));
            }
            _ => {}
        }
        if !one_hot && names.len() != per_row {
            let count = names.len();
            return Err(format!(
                "the model takes {per_row} labels a row, and `data.label` gives {count}"
            ));
        }
        let words = classes.map(|classes| Arc::new(Words::new(classes)));
        let field = |name| {
            let kind = match &words {
                Some(words) => Kind::Class { words: words.clone(), one_hot, ignored },
                None => {
                    Kind::Number { scaling: Scaling::NONE, range: Range::Label { kind, ignored } }
                }
            };
            Field { name, tensor: self.graph.inputs().len(), kind, fill: None }
        };
        Ok(names.into_iter().map(field).collect())
    }

    pub fn check_classes(&self, scored: usize) -> Result<(), String> {
        match self.data.classes.as_ref().map(Vec::len) {
            Some(listed) if listed != scored => {
                Err(format!("`data.classes` lists {listed} classes, and the model scores {scored}"))
            }
            _ => Ok(()),
        }
    }

    pub fn weight(&self) -> Option<Field> {
        let name = self.training.and(self.data.weight.clone())?;
        let kind = Kind::Number { scaling: Scaling::NONE, range: Range::Weight };
        Some(Field { name, tensor: self.graph.inputs().len() + 1, kind, fill: None })
    }
}

impl Feed<'_> {
    /// One for each number in a row of this shape, whose first axis is its channels. Where the row
    /// comes from `fields`, a list may also have entries for their categories, which are dropped.
    pub fn scalings(&self, fields: &[Field], shape: &[usize]) -> Result<Vec<Scaling>, String> {
        let len: usize = shape.iter().product();
        let spread = |key: &str, given: &[f64]| -> Result<Vec<f64>, String> {
            let count = given.len();
            if count == fields.len() && count > 0 {
                let numbers = given.iter().zip(fields).filter(|(_, field)| field.is_number());
                Ok(numbers.map(|(&number, _)| number).collect())
            } else if count == 1 || count == len || shape.first() == Some(&count) {
                Ok((0..len).map(|at| given[at / (len / count)]).collect())
            } else {
                Err(format!(
                    "`{}.{key}` has {count} numbers, and must have one, or one for each feature or channel",
                    self.table
                ))
            }
        };
        let scales = spread("scale", self.keys.scale.as_slice())?;
        let offsets = spread("offset", self.keys.offset.as_slice())?;
        Ok(scales
            .into_iter()
            .zip(offsets)
            .map(|(scale, offset)| Scaling { scale, offset })
            .collect())
    }
}
