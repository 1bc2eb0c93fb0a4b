"""Reading tables as people, spreadsheets and loggers write them."""
