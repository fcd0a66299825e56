//! Writes an SQLite file of two pages: the schema, and the rows of its one table.
//!
//! The format is fixed, and linking SQLite to write a few rows would add its C code to the supervisor.

const MAGIC: &[u8] = b"SQLite format 3\0";
const FILE_HEADER_BYTES: usize = 100;
const MIN_PAGE_BYTES: usize = 1 << 10;
const MAX_PAGE_BYTES: usize = 1 << 15;
const PAGES: u32 = 2;
/// The read and write versions, the bytes reserved in each page, and three fixed fractions of a payload.
const FIXED_SETTINGS: [u8; 6] = [1, 1, 0, 64, 32, 32];
const SCHEMA_FORMAT: u32 = 4;
const ENCODING_UTF_8: u32 = 1;

const TABLE_LEAF_PAGE: u8 = 0x0d;
const PAGE_HEADER_BYTES: usize = 8;
const CELL_POINTER_BYTES: usize = 2;
/// A row needs overflow pages unless it is this much smaller than a page.
const OVERFLOW_MARGIN_BYTES: usize = 35;

// These are serial types. A blob's or a text's is twice its length more.
const TYPE_NULL: usize = 0;
const TYPE_INTEGER_32: usize = 4;
const TYPE_BLOB: usize = 12;
const TYPE_TEXT: usize = 13;

const VARINT_BITS: u32 = 7;
const VARINT_CONTINUES: u8 = 0x80;

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Null,
    Integer(u32),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// A table of fewer than forty columns.
pub struct Table {
    /// The table's row in the schema.
    schema: Vec<u8>,
    cells: Vec<Vec<u8>>,
}

impl Table {
    pub fn new(name: &str, columns: &str) -> Self {
        let statement = format!("CREATE TABLE {name} ({columns})");
        let root_page = Field::Integer(PAGES);
        let row =
            [Field::Text("table"), Field::Text(name), Field::Text(name), root_page, Field::Text(&statement)];
        Self { schema: cell(1, &row), cells: Vec::new() }
    }

    pub fn next_row_id(&self) -> u32 {
        self.cells.len() as u32 + 1
    }

    /// Adds a row. Returns false if the largest page has no room for it.
    pub fn insert(&mut self, row: &[Field<'_>]) -> bool {
        self.cells.push(cell(self.next_row_id(), row));
        let fits = self.bytes_needed() <= MAX_PAGE_BYTES;
        if !fits {
            self.cells.pop();
        }
        fits
    }

    fn bytes_needed(&self) -> usize {
        OVERFLOW_MARGIN_BYTES + self.cells.iter().map(|cell| CELL_POINTER_BYTES + cell.len()).sum::<usize>()
    }

    pub fn into_file(self) -> Vec<u8> {
        let page_bytes = self.bytes_needed().next_power_of_two().max(MIN_PAGE_BYTES);
        let mut header = [MAGIC, &(page_bytes as u16).to_be_bytes(), &FIXED_SETTINGS].concat();
        // The zeros are the change counter, the list of free pages, the schema's cookie, and two unused settings.
        header.extend(
            [0, PAGES, 0, 0, 0, SCHEMA_FORMAT, 0, 0, ENCODING_UTF_8].into_iter().flat_map(u32::to_be_bytes),
        );
        header.resize(FILE_HEADER_BYTES, 0);
        [leaf_page(header, &[self.schema], page_bytes), leaf_page(Vec::new(), &self.cells, page_bytes)]
            .concat()
    }
}

/// Fills up `page`, which may hold the file's header. The cells go at its end, and pointers to them at its start.
fn leaf_page(mut page: Vec<u8>, cells: &[Vec<u8>], page_bytes: usize) -> Vec<u8> {
    let content = cells.concat();
    let start = page_bytes - content.len();
    let pointers_at = page.len() + PAGE_HEADER_BYTES;
    let first_free_block = 0;
    page.push(TABLE_LEAF_PAGE);
    page.extend(
        [first_free_block, cells.len(), start].into_iter().flat_map(|field| (field as u16).to_be_bytes()),
    );
    page.resize(pointers_at, 0);
    let mut offset = start;
    for cell in cells {
        page.extend((offset as u16).to_be_bytes());
        offset += cell.len();
    }
    page.resize(start, 0);
    page.extend(content);
    page
}

fn cell(row_id: u32, row: &[Field<'_>]) -> Vec<u8> {
    let (mut types, mut values) = (Vec::new(), Vec::new());
    for field in row {
        let (serial_type, value) = match *field {
            Field::Null => (TYPE_NULL, &[][..]),
            Field::Integer(number) => (TYPE_INTEGER_32, &number.to_be_bytes()[..]),
            Field::Text(text) => (TYPE_TEXT + 2 * text.len(), text.as_bytes()),
            Field::Blob(bytes) => (TYPE_BLOB + 2 * bytes.len(), bytes),
        };
        types.extend(varint(serial_type));
        values.extend_from_slice(value);
    }
    // The header's length counts its own byte.
    let record = [varint(1 + types.len()), types, values].concat();
    [varint(record.len()), varint(row_id as usize), record].concat()
}

fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8 & !VARINT_CONTINUES];
    while number >> VARINT_BITS != 0 {
        number >>= VARINT_BITS;
        bytes.insert(0, number as u8 | VARINT_CONTINUES);
    }
    bytes
}
