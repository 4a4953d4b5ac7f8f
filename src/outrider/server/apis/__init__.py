"""Each API's fields and replies. All translate to one `ApiRequest`."""
