//! Keeps a message short, however long the text of the user's that it quotes.

/// In characters: the most that a word and a message may have, and what stays of each end if they
/// have more. The cause is at one of the ends.
const WORD: (usize, usize) = (300, 80);
const MESSAGE: (usize, usize) = (2000, 400);

fn cut(text: &str, (most, end): (usize, usize)) -> String {
    let mut places = text.char_indices().map(|(at, _)| at);
    match (places.clone().nth(most), places.nth(end), places.nth_back(end - 1)) {
        (Some(_), Some(head), Some(tail)) => format!("{}…{}", &text[..head], &text[tail..]),
        _ => text.into(),
    }
}

/// Leaves out the middle of a very long word, and then of a very long message.
pub fn abridged(message: String) -> String {
    if message.len() <= WORD.0 {
        return message;
    }
    cut(&String::from_iter(message.split_inclusive(' ').map(|word| cut(word, WORD))), MESSAGE)
}
